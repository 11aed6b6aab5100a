//! Feeds arbitrary bytes to all that reads a connection. A panic here is a finding.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::connection::Frame;
use super::handshake::{Handshake, SHORT_BYTES};
use super::poller::EventKey;
use super::rendezvous::{RankReport, Rendezvous, Reply};
use super::requests::{
    Answer, BuildInfo, ChildSlot, Hello, InitCaller, InitRefusal, Introduction, ServerRequest,
    Welcome,
};
use super::router::{EndpointId, Router};
use super::wire::{Broken, Wire, decode, encode};
use super::{BootstrapId, Handler, Loss, ServerAddress, Topic};
use crate::error::{Error, Result};
use crate::os::Token;

fn token(fill: u8) -> Token {
    Token::from_bytes([fill; 16])
}

/// Both ends of a connection after step 2 of the handshake, if the client accepts the server.
pub(super) fn connect(secrets: [Token; 2], nonces: [Token; 2]) -> Result<[Wire; 2], Broken> {
    let mut client = Handshake::client(secrets[0], nonces[0]);
    let mut server = Handshake::server(secrets[1], nonces[1]);
    server.buffers.input.add(&client.buffers.output.drain());
    let mut server = server.advance()?.ok_or(Broken::Garbled)?;
    client.buffers.input.add(&server.buffers.output.drain());
    Ok([client.advance()?.ok_or(Broken::Garbled)?, server])
}

pub fn run(bytes: &[u8]) {
    without_secret(bytes);
    with_flipped_bit(bytes);
    with_secret(bytes);
    let mut id = [0; 128];
    id.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
    if let Ok(id) = BootstrapId::from_bytes(&id) {
        assert!(id.server.sockets().len() <= 16);
    }
}

/// Without the secret, no bytes get a message accepted by either end.
fn without_secret(bytes: &[u8]) {
    let piece_bytes = 1 + bytes.len() % 7;
    for (mut handshake, is_client) in [
        (Handshake::client(token(1), token(2)), true),
        (Handshake::server(token(1), token(3)), false),
    ] {
        let mut pieces = bytes.chunks(piece_bytes);
        let outcome = pieces.find_map(|piece| {
            handshake.buffers.input.add(piece);
            handshake.advance().transpose()
        });
        if let Some(Ok(mut wire)) = outcome {
            assert!(!is_client, "a client accepted a server without the secret");
            pieces.for_each(|piece| wire.buffers.input.add(piece));
            assert!(!matches!(wire.pop(SHORT_BYTES), Ok(Some(_))), "a forgery passed");
        }
    }
}

/// A message arrives as it was sent, and not at all if one bit of its frame is changed.
fn with_flipped_bit(bytes: &[u8]) {
    let [mut client, mut server] =
        connect([token(1); 2], [token(2), token(3)]).expect("a handshake");
    client.push(bytes);
    server.buffers.input.add(&client.buffers.output.drain());
    assert_eq!(server.pop(bytes.len()), Ok(Some(bytes.to_vec())));

    server.push(bytes);
    let mut frame = server.buffers.output.drain();
    let choice = bytes.iter().fold(0_usize, |sum, &byte| sum.wrapping_mul(31) ^ usize::from(byte));
    let bit = choice % (8 * frame.len());
    frame[bit / 8] ^= 1 << (bit % 8);
    client.buffers.input.add(&frame);
    assert!(!matches!(client.pop(usize::MAX), Ok(Some(_))), "a changed frame was accepted");
}

struct NoHandler;

impl Handler for NoHandler {
    fn receive(&self, _: usize, _: &[u8]) {}
    fn lost(&self, _: usize, _: Loss) {}
}

fn peer() -> ServerAddress {
    let mut address = ServerAddress::new(token(4), 1, 2);
    address.add([10, 0, 0, 1].into());
    address.add([0xfd00, 0, 0, 0, 0, 0, 0, 1].into());
    address
}

fn endpoint_id(rank: usize) -> EndpointId {
    EndpointId { name: token(5), topic: Topic::Health, rank }
}

fn router_of(rank: usize) -> Router {
    let mut router = Router::default();
    router.open(endpoint_id(rank), Arc::new([peer(); 2]), Weak::<NoHandler>::new());
    router
}

/// A rank that has the secret may still be broken. Each message follows a byte with its length.
fn with_secret(mut bytes: &[u8]) {
    let (mut rendezvous, mut router) = (Rendezvous::default(), router_of(0));
    let (mut now, mut connections) = (Instant::now(), 0);
    while let Some((&length, rest)) = bytes.split_first() {
        let message;
        (message, bytes) = rest.split_at(rest.len().min(length.into()));
        decode::<Introduction>(message).map(|it| it.build.check_against(&it.build));
        decode::<Welcome>(message).and_then(|welcome| decode::<Answer>(&welcome.answer));
        decode::<Reply>(message);
        decode::<Result<Vec<(usize, ServerAddress)>>>(message);
        match (decode(message), decode(message)) {
            (Some(ServerRequest::Rendezvous(hello)), _) => {
                connections += 1;
                hello.address.sockets();
                let replies = rendezvous.arrive(connections, hello, now);
                assert!(replies.iter().any(|reply| reply.0 == connections), "a rank gets no reply");
            }
            (Some(ServerRequest::Refusal(refusal)), _) => rendezvous.note_refusal(refusal, now),
            (_, Some(RankReport::Linked)) => drop(rendezvous.linked(connections)),
            (_, Some(RankReport::Failed(error))) => drop(rendezvous.fail(error)),
            _ => {}
        }
        if let Some(Frame::Envelope(_, envelope)) = decode(message) {
            router.receive(peer(), envelope);
        }
        now += Duration::from_secs(40);
        rendezvous.tick(now);
        assert!(rendezvous.due().is_none_or(|due| due > now), "a rendezvous would spin");
    }
    router.close(endpoint_id(0));
    assert!(!router.needs(EventKey::connection_to(&peer())), "a connection is never released");
}

/// Well-formed inputs to start from.
pub fn seeds() -> Result<Vec<Vec<u8>>> {
    let origin = InitCaller { process: 1, thread: Some(2) };
    let refusal =
        ServerRequest::Refusal(InitRefusal { rank: -1, origin, message: "refused".into() });
    let hello = |rank| {
        let (slot, address) = (ChildSlot { tree: (token(6), [0; 2]), rank }, peer());
        let (stall_warning, timeout) = (Duration::from_secs(60), Some(Duration::from_secs(120)));
        let hello = Hello { slot, ranks: 3, address, origin, stall_warning, timeout };
        encode(&ServerRequest::Rendezvous(hello))
    };
    let mut sender = router_of(1);
    sender.send(endpoint_id(1), 0, Ok(vec![1, 2, 3]));
    sender.close(endpoint_id(1));
    let envelopes =
        sender.outgoing.into_iter().map(|(_, envelope)| encode(&Frame::Envelope(1, envelope)));
    let build =
        BuildInfo { version: 1, host: "ash".into(), pid: 2, library: "librccl.so.1".into() };
    let gone = Error::remote("gone");
    let scripts: [Result<Vec<_>>; 5] = [
        [hello(0), encode(&refusal), hello(1)].into_iter().collect(),
        [hello(0), hello(2), encode(&RankReport::Linked), hello(1)].into_iter().collect(),
        [hello(1), encode(&RankReport::Failed(gone)), hello(0)].into_iter().collect(),
        envelopes.collect(),
        [encode(&Introduction { build, session: None, request: Vec::new() })].into_iter().collect(),
    ];
    let id = BootstrapId { server: peer(), session: Some(token(7)) }.to_bytes()?;
    let mut greeting = Handshake::client(token(8), token(9)).buffers.output.drain();
    greeting.extend([0; 40]);
    let mut seeds = vec![id.to_vec(), greeting, vec![0; 64]];
    for script in scripts {
        seeds.push(script?.iter().flat_map(|it| [&[it.len() as u8], &it[..]].concat()).collect());
    }
    Ok(seeds)
}
