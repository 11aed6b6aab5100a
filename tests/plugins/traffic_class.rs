//! `ncclConfig_t.trafficClass`, which version 10 takes in `connect` and later ones in `init`.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use oxccl::{Buffer, Communicator, Op, Result};
use oxccl_harness::api::{Config, UniqueId};

use crate::job;
use crate::kit::Kit;

unsafe extern "C" {
    fn ncclCommInitRankConfig(
        comm: *mut *mut c_void,
        ranks: c_int,
        id: UniqueId,
        rank: c_int,
        config: *const Config,
    ) -> c_int;
    fn ncclAllReduce(
        input: *const c_int,
        output: *mut c_int,
        count: usize,
        data_type: c_int,
        operator: c_int,
        comm: *mut c_void,
        stream: *mut c_void,
    ) -> c_int;
    fn ncclCommDestroy(comm: *mut c_void) -> c_int;
}

const INT32: c_int = 2;
const CLASSES: [c_int; 4] = [106, Config::UNSET, 0, 106];
const NEXT: &str = "the next communicator";

/// Sums on a new communicator of each class.
fn sum_in_each_class(mut first: Communicator) -> Result<()> {
    let rank = first.rank() as c_int;
    for traffic_class in CLASSES {
        let own = if rank == 0 { oxccl::UniqueId::new()?.to_bytes() } else { [0; 128] };
        let mut id = Buffer::from_slice(&first, &[0_u8; 128])?;
        first.all_reduce(&Buffer::from_slice(&first, &own)?, &mut id, Op::Sum)?;
        let id = UniqueId(id.download()?.try_into().unwrap());
        println!("{NEXT}");
        let (mut comm, mut sum) = (null_mut(), 0);
        let config = Config { traffic_class, ..Config::default() };
        // SAFETY: the pointers are valid for the calls, and the handle is destroyed once.
        unsafe {
            assert_eq!(ncclCommInitRankConfig(&mut comm, 2, id, rank, &config), 0);
            assert_eq!(ncclAllReduce(&(rank + 1), &mut sum, 1, INT32, 0, comm, null_mut()), 0);
            assert_eq!(ncclCommDestroy(comm), 0);
        }
        assert_eq!(sum, 3);
    }
    Ok(())
}

#[test]
fn each_communicator_connects_with_its_own_class() {
    job::enter_with(sum_in_each_class);
    let kit = Kit::new();
    for version in 9..=12 {
        let file = kit.plugin(version, "plain");
        let logs = job::run([&[("NCCL_NET_PLUGIN", &*file)][..]; 2]);
        let warnings = logs.each_ref().map(|log| log.lines_with("config.trafficClass").len());
        assert_eq!(warnings, [usize::from(version < 10), 0]);
        for log in logs {
            log.assert_right();
            let inits = log.lines_with("the test plugin is ready").len();
            assert_eq!(inits, if version < 11 { 1 } else { 3 }, "{}", log.0);
            for (part, class) in log.0.split(NEXT).skip(1).zip(CLASSES) {
                let all = part.matches("connect with traffic class").count();
                let right = part.matches(&format!("connect with traffic class {class}\n")).count();
                let is_given = version >= 10 && class != Config::UNSET;
                assert_eq!((all, all > 0), (right, is_given), "version {version}: {part}");
            }
        }
    }
}
