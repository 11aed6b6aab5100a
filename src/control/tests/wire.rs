//! The handshake, the frames and the addresses, with no sockets.

use std::net::IpAddr;

use crate::control::fuzz::connect;
use crate::control::handshake::Handshake;
use crate::control::wire::Broken::{self, Garbled};
use crate::control::wire::Wire;
use crate::control::{BootstrapId, ServerAddress};
use crate::os::Token;

fn tokens<const COUNT: usize>() -> [Token; COUNT] {
    std::array::from_fn(|_| Token::new().unwrap())
}

fn frame(wire: &mut Wire, message: &[u8]) -> Vec<u8> {
    wire.push(message);
    wire.buffers.output.drain()
}

fn receive(wire: &mut Wire, frame: &[u8]) -> Result<Option<Vec<u8>>, Broken> {
    wire.buffers.input.add(frame);
    wire.pop(100)
}

#[test]
fn each_end_refuses_the_other_without_the_secret() {
    assert!(connect(tokens(), tokens()).is_err());
    let ([secret, guess], nonces) = (tokens(), tokens());
    let [mut impostor, _] = connect([guess; 2], nonces).unwrap();
    let [_, mut server] = connect([secret; 2], nonces).unwrap();
    assert_eq!(receive(&mut server, &frame(&mut impostor, b"hello")), Err(Garbled));
}

#[test]
fn a_frame_cannot_be_replayed_reflected_or_moved_to_another_connection() {
    let ([secret, other_nonce], nonces) = (tokens(), tokens());
    let [mut client, mut server] = connect([secret; 2], nonces).unwrap();
    let [first, second] = [b"one", b"two"].map(|message| frame(&mut client, message));
    assert_eq!(receive(&mut server, &first), Ok(Some(b"one".into())));
    assert_eq!(receive(&mut server, &first), Err(Garbled));
    // The server's proof was its first frame, so this one has the number that the client expects.
    assert_eq!(receive(&mut client, &second), Err(Garbled));
    let [_, mut later] = connect([secret; 2], [nonces[0], other_nonce]).unwrap();
    assert_eq!(receive(&mut later, &first), Err(Garbled));
}

#[test]
fn a_frame_with_any_bit_changed_is_never_accepted() {
    let (secrets, nonces) = ([Token::new().unwrap(); 2], tokens());
    let sent = frame(&mut connect(secrets, nonces).unwrap()[0], b"one");
    for bit in 0..sent.len() * 8 {
        let ([_, mut server], mut changed) = (connect(secrets, nonces).unwrap(), sent.clone());
        changed[bit / 8] ^= 1 << (bit % 8);
        assert!(!matches!(receive(&mut server, &changed), Ok(Some(_))), "bit {bit}");
    }
}

#[test]
fn no_secret_and_no_message_travels_in_clear() {
    let [secret, payload, nonce] = tokens();
    let [mut client, _] = connect([secret; 2], [nonce; 2]).unwrap();
    let frames = [(); 2].map(|()| frame(&mut client, payload.bytes()));
    assert_ne!(frames[0][4..20], frames[1][4..20], "the key stream is used twice");
    let seen = [Handshake::client(secret, nonce).buffers.output.drain(), frames.concat()].concat();
    assert!(seen.windows(16).all(|bytes| bytes != secret.bytes() && bytes != payload.bytes()));
}

#[test]
fn a_length_beyond_the_limit_is_refused_before_its_bytes_come() {
    let [mut client, mut server] = connect([Token::new().unwrap(); 2], tokens()).unwrap();
    assert_eq!(receive(&mut server, &frame(&mut client, &[7; 100])), Ok(Some(vec![7; 100])));
    assert_eq!(receive(&mut server, &frame(&mut client, &[7; 101])[..4]), Err(Garbled));
}

#[test]
fn an_id_keeps_as_many_addresses_as_fit_in_their_order() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut address = ServerAddress::new(Token::new().unwrap(), u64::MAX, u64::MAX);
        address.set_port(u16::MAX);
        let ip = |_| match random.u64(..=seed % 8) {
            1 => IpAddr::from(random.u128(..).to_le_bytes()),
            _ => IpAddr::from(random.u32(..).to_le_bytes()),
        };
        let kept: Vec<_> = (0..40).map(ip).filter(|&ip| address.add(ip)).collect();
        assert!(kept.len() >= 4);
        let id = BootstrapId { server: address, session: Some(Token::new().unwrap()) };
        let read = BootstrapId::from_bytes(&id.to_bytes().unwrap()).unwrap();
        assert_eq!(read, id);
        assert!(read.server.sockets().iter().map(|socket| socket.ip()).eq(kept));
    }
}
