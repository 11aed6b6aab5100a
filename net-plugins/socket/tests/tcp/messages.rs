//! What an open connection carries.

use std::time::Duration;

use fastrand::Rng;
use oxccl_net::{ErrorKind, Memory, MemoryKind};

use crate::fixture::*;

tests![
    random_sizes_and_interleavings_arrive_whole_and_in_order,
    a_full_queue_asks_for_a_retry,
    a_message_longer_than_its_receive_is_an_error_and_writes_nothing,
    testing_a_request_advances_the_others,
    idle_connections_wake,
    a_message_that_is_cut_short_is_an_error,
    only_host_memory_is_registered,
];

const UNTOUCHED: u8 = 0xA5;

fn random_sizes_and_interleavings_arrive_whole_and_in_order() {
    for seed in 0..24 {
        let mut rng = Rng::with_seed(seed);
        let variables = [
            ("NCCL_SOCKET_NTHREADS", ["0", "1", "3"][seed as usize % 3]),
            ("NCCL_NSOCKS_PERTHREAD", ["1", "2"][seed as usize % 2]),
            ("NCCL_SOCKET_MIN_TASKSIZE", ["1", "5000", "65536"][rng.usize(..3)]),
        ];
        let (sender, receiver) = pair(&*loopback(&variables));
        let size = |_| match rng.u8(..20) {
            0..2 => 0,
            2..6 => rng.usize(16_620..16_660),
            6 => rng.usize(..2 << 20),
            _ => rng.usize(..1 << 18) >> rng.u8(..18),
        };
        let sizes: Vec<_> = (0..200).map(size).collect();
        let mut ends = [sender, receiver].map(|link| (link, 0, Vec::<(usize, Posted)>::new()));
        while ends.iter().any(|(_, next, open)| *next < sizes.len() || !open.is_empty()) {
            let side = rng.usize(..2);
            let (link, next, open) = &mut ends[side];
            for _ in 0..rng.usize(..40) {
                if rng.bool() && *next < sizes.len() && open.len() < 40 {
                    let room = sizes[*next] + side * rng.usize(..2) * rng.usize(..300);
                    let memory = match side {
                        0 => pattern(*next as u64, room),
                        _ => vec![UNTOUCHED; room + 16],
                    };
                    if let Some(posted) = Posted::part(link, memory, room).unwrap() {
                        open.push((*next, posted));
                        *next += 1;
                    }
                } else if let Some(pick) = rng.choice(0..open.len())
                    && let Some(length) = open[pick].1.test(link).unwrap()
                {
                    let (number, posted) = open.remove(pick);
                    assert_eq!(length, sizes[number], "seed {seed}");
                    let (message, rest) = posted.memory.split_at(length);
                    assert!(message == pattern(number as u64, length), "seed {seed}");
                    assert!(rest.iter().all(|&byte| byte == UNTOUCHED), "seed {seed}");
                }
            }
            std::thread::yield_now();
        }
    }
}

fn a_full_queue_asks_for_a_retry() {
    let (mut sender, mut receiver) = pair(&*loopback(INLINE));
    let sends: Vec<_> = (0..64).map(|n| Posted::new(&mut sender, vec![n; n.into()])).collect();
    assert!(Posted::part(&mut sender, vec![0], 1).unwrap().is_none());
    let receives: Vec<_> = (0..64).map(|_| Posted::new(&mut receiver, vec![0; 64])).collect();
    for n in (0..64).rev() {
        assert_eq!(sends[n].wait(&mut sender), Ok(n));
        assert_eq!(receives[n].wait(&mut receiver), Ok(n));
    }
    carry(&mut (sender, receiver), 1);
}

fn a_message_longer_than_its_receive_is_an_error_and_writes_nothing() {
    for (variables, room) in [(INLINE, 0), (INLINE, 100), (THREADED, 100_000)] {
        let (mut sender, mut receiver) = pair(&*loopback(variables));
        let _send = Posted::new(&mut sender, vec![1; room + 1]);
        let memory = vec![UNTOUCHED; room + 1];
        let receive = Posted::part(&mut receiver, memory, room).unwrap().unwrap();
        let error = receive.wait(&mut receiver).unwrap_err();
        drop(sender);
        assert_eq!(error.kind, ErrorKind::InvalidUsage);
        assert_mentions(&error.message, &[&format!("{} bytes", room + 1), "on lo", "127.0.0.1:"]);
        assert!(receive.memory.iter().all(|&byte| byte == UNTOUCHED));
    }
}

fn testing_a_request_advances_the_others() {
    let variables = [("NCCL_SOCKET_NTHREADS", "0"), ("NCCL_NSOCKS_PERTHREAD", "2")];
    for (tested, awaited) in [(1, 0), (0, 1)] {
        let (mut sender, mut receiver) = pair(&*loopback(&variables));
        let sends = [0, 1].map(|seed| Posted::new(&mut sender, pattern(seed, 48 << 20)));
        let receives = [0, 1].map(|_| Posted::new(&mut receiver, vec![0; 48 << 20]));
        let mut sent = None;
        until(|| {
            sent = sent.or_else(|| sends[tested].test(&mut sender).unwrap());
            receives[awaited].test(&mut receiver).unwrap().map(drop).or(sent.map(drop))
        });
        // Both have come further than the kernel's buffers alone would take them.
        for (receive, send) in receives.iter().zip(&sends) {
            assert!(receive.memory[..8 << 20] == send.memory[..8 << 20]);
        }
    }
}

fn idle_connections_wake() {
    let net = loopback(THREADED);
    let mut pairs: Vec<_> = (0..12).map(|_| pair(&*net)).collect();
    for bytes in [100, 300_000, 0] {
        let receives: Vec<_> =
            pairs.iter_mut().map(|pair| Posted::new(&mut pair.1, vec![0; bytes])).collect();
        for _ in 0..600 {
            for (pair, receive) in pairs.iter_mut().zip(&receives) {
                assert_eq!(receive.test(&mut pair.1), Ok(None));
            }
        }
        for (pair, receive) in pairs.iter_mut().zip(receives) {
            let send = Posted::new(&mut pair.0, pattern(2, bytes));
            finish(pair, send, receive);
        }
    }
}

fn a_message_that_is_cut_short_is_an_error() {
    for variables in [INLINE, THREADED] {
        let (mut sender, mut receiver) = pair(&*loopback(variables));
        let send = Posted::new(&mut sender, vec![1; 64 << 20]);
        for_a_while(Duration::from_millis(50), || assert_eq!(send.test(&mut sender), Ok(None)));
        drop((sender, send));
        let error = Posted::new(&mut receiver, vec![0; 64 << 20]).wait(&mut receiver).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Remote);
    }
}

fn only_host_memory_is_registered() {
    let (mut sender, _receiver) = pair(&*loopback(INLINE));
    // SAFETY: the memory is empty.
    let mut register = |kind| unsafe { sender.register(Memory { address: 0, bytes: 0, kind }) };
    assert!(register(MemoryKind::Host).is_ok());
    assert_eq!(register(MemoryKind::Gpu).unwrap_err().kind, ErrorKind::InvalidArgument);
}
