//! Feeds arbitrary bytes to all that reads a connection. A panic here is a finding.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::exchange::{EndpointId, Router};
use super::handshake::{
    Answer, Build, ChildSlot, Introduction, Opening, Request, SHORT_BYTES, Welcome,
};
use super::line::Frame;
use super::poller::Key;
use super::rendezvous::{Hello, Origin, Refusal, Rendezvous, Reply, Report};
use super::wire::{Garbled, Wire, decode, encode};
use super::{Handler, Loss, ServerAddress, Topic, UniqueId};
use crate::error::{Error, Result};
use crate::os::Token;

fn token(fill: u8) -> Token {
    Token::from_bytes([fill; 16])
}

/// Both ends of a connection, after step 2 of the handshake, if the caller accepts the callee.
pub(super) fn connect(secrets: [Token; 2], nonces: [Token; 2]) -> Result<[Wire; 2], Garbled> {
    let mut caller = Opening::caller(secrets[0], nonces[0]);
    let mut callee = Opening::callee(secrets[1], nonces[1]);
    callee.buffers.input.add(&caller.buffers.output.drain());
    let mut callee = callee.advance()?.ok_or(Garbled)?;
    caller.buffers.input.add(&callee.buffers.output.drain());
    Ok([caller.advance()?.ok_or(Garbled)?, callee])
}

pub fn run(bytes: &[u8]) {
    as_stranger(bytes);
    as_meddler(bytes);
    as_rank(bytes);
    let mut id = [0; 128];
    id.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
    if let Ok(id) = UniqueId::from_bytes(&id) {
        assert!(id.meeting_place.sockets().len() <= 16);
    }
}

/// Without the secret, no bytes get a message accepted by either end.
fn as_stranger(bytes: &[u8]) {
    let piece_bytes = 1 + bytes.len() % 7;
    for (mut opening, is_caller) in
        [(Opening::caller(token(1), token(2)), true), (Opening::callee(token(1), token(3)), false)]
    {
        let mut pieces = bytes.chunks(piece_bytes);
        let outcome = pieces.find_map(|piece| {
            opening.buffers.input.add(piece);
            opening.advance().transpose()
        });
        if let Some(Ok(mut wire)) = outcome {
            assert!(!is_caller, "a caller took a stranger for the callee");
            pieces.for_each(|piece| wire.buffers.input.add(piece));
            assert!(!matches!(wire.pop(SHORT_BYTES), Ok(Some(_))), "a stranger was heard");
        }
    }
}

/// A message arrives as it was sent, and not at all if one bit of its frame is changed.
fn as_meddler(bytes: &[u8]) {
    let [mut caller, mut callee] =
        connect([token(1); 2], [token(2), token(3)]).expect("a handshake");
    caller.push(bytes);
    callee.buffers.input.add(&caller.buffers.output.drain());
    assert_eq!(callee.pop(bytes.len()), Ok(Some(bytes.to_vec())));

    callee.push(bytes);
    let mut frame = callee.buffers.output.drain();
    let choice = bytes.iter().fold(0_usize, |sum, &byte| sum.wrapping_mul(31) ^ usize::from(byte));
    let bit = choice % (8 * frame.len());
    frame[bit / 8] ^= 1 << (bit % 8);
    caller.buffers.input.add(&frame);
    assert!(!matches!(caller.pop(usize::MAX), Ok(Some(_))), "a changed frame was accepted");
}

struct Deaf;

impl Handler for Deaf {
    fn hear(&self, _: usize, _: &[u8]) {}
    fn lost(&self, _: usize, _: Loss) {}
}

fn peer() -> ServerAddress {
    let mut address = ServerAddress::new(token(4), 1, 2);
    address.add([10, 0, 0, 1].into());
    address.add([0xfd00, 0, 0, 0, 0, 0, 0, 1].into());
    address
}

fn mailbox(rank: usize) -> EndpointId {
    EndpointId { name: token(5), topic: Topic::Health, rank }
}

fn exchange_of(rank: usize) -> Router {
    let mut exchange = Router::default();
    exchange.open(mailbox(rank), Arc::new([peer(); 2]), Weak::<Deaf>::new());
    exchange
}

/// A rank that has the secret may still be broken. Each message follows a byte with its length.
fn as_rank(mut bytes: &[u8]) {
    let (mut meeting, mut exchange) = (Rendezvous::default(), exchange_of(0));
    let (mut now, mut connections) = (Instant::now(), 0);
    while let Some((&length, rest)) = bytes.split_first() {
        let message;
        (message, bytes) = rest.split_at(rest.len().min(length.into()));
        decode::<Introduction>(message).map(|it| it.build.check_against(&it.build));
        decode::<Welcome>(message).and_then(|welcome| decode::<Answer>(&welcome.answer));
        decode::<Reply>(message);
        decode::<Result<Vec<(usize, ServerAddress)>>>(message);
        match (decode(message), decode(message)) {
            (Some(Request::Meet(hello)), _) => {
                connections += 1;
                hello.address.sockets();
                let replies = meeting.arrive(connections, hello, now);
                assert!(replies.iter().any(|reply| reply.0 == connections), "a guest is ignored");
            }
            (Some(Request::Refusal(refusal)), _) => meeting.note_refusal(refusal, now),
            (_, Some(Report::Linked)) => drop(meeting.linked(connections)),
            (_, Some(Report::Failed(error))) => drop(meeting.fail(error)),
            _ => {}
        }
        if let Some(Frame::Envelope(_, letter)) = decode(message) {
            exchange.receive(peer(), letter);
        }
        now += Duration::from_secs(40);
        meeting.tick(now);
        assert!(meeting.due().is_none_or(|due| due > now), "a meeting would spin");
    }
    exchange.close(mailbox(0));
    assert!(!exchange.needs(Key::line_of(&peer())), "a line is never let go");
}

/// Well-formed inputs to start from.
pub fn seeds() -> Result<Vec<Vec<u8>>> {
    let origin = Origin { process: 1, thread: Some(2) };
    let refusal = Request::Refusal(Refusal { rank: -1, origin, message: "refused".into() });
    let meet = |rank| {
        let (door, minute) =
            (ChildSlot { tree: (token(6), [0; 2]), rank }, Duration::from_secs(60));
        let timeout = Some(2 * minute);
        encode(&Request::Meet(Hello {
            door,
            ranks: 3,
            address: peer(),
            origin,
            stall_warning: minute,
            timeout,
        }))
    };
    let mut sender = exchange_of(1);
    sender.send(mailbox(1), 0, Ok(vec![1, 2, 3]));
    sender.close(mailbox(1));
    let letters =
        sender.outgoing.into_iter().map(|(_, letter)| encode(&Frame::Envelope(1, letter)));
    let build = Build { version: 1, host: "ash".into(), pid: 2, library: "librccl.so.1".into() };
    let scripts: [Result<Vec<_>>; 5] = [
        [meet(0), encode(&refusal), meet(1)].into_iter().collect(),
        [meet(0), meet(2), encode(&Report::Linked), meet(1)].into_iter().collect(),
        [meet(1), encode(&Report::Failed(Error::remote("gone"))), meet(0)].into_iter().collect(),
        letters.collect(),
        [encode(&Introduction { build, job: None, request: Vec::new() })].into_iter().collect(),
    ];
    let id = UniqueId { meeting_place: peer(), job: Some(token(7)) }.to_bytes()?;
    let mut greeting = Opening::caller(token(8), token(9)).buffers.output.drain();
    greeting.extend([0; 40]);
    let mut seeds = vec![id.to_vec(), greeting, vec![0; 64]];
    for script in scripts {
        seeds.push(script?.iter().flat_map(|it| [&[it.len() as u8], &it[..]].concat()).collect());
    }
    Ok(seeds)
}
