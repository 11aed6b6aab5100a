use std::panic::{AssertUnwindSafe, catch_unwind};

use oxccl_net::{Level, Memory, MemoryKind};

use crate::bed::Bed;
use crate::fail_over::goes_over;
use crate::traffic::Traffic;

fn start(bed: &Bed, on_gpu: bool) -> Traffic {
    Traffic::new(&*bed.host('a', "").1, &*bed.host('b', "").1, 8, on_gpu).unwrap()
}

pub fn data_is_there_after_the_flush_on_either_rail(bed: &Bed) {
    let mut traffic = start(bed, true);
    traffic.run_with(200, || bed.set_link(0, false)).unwrap();
    assert!(goes_over(bed, &mut traffic, 1));
    bed.set_link(0, true);
    crate::traffic::wait_for("the first rail", || goes_over(bed, &mut traffic, 0));
    for words in ["rxe0a read dma-buf", "rxe0b wrote dma-buf", "rxe1b wrote dma-buf"] {
        assert!(bed.journal().contains(words));
    }
}

/// Shows that the stand-in can tell.
pub fn data_is_not_there_without_the_flush(bed: &Bed) {
    let mut traffic = start(bed, true);
    traffic.receiver.flushes = false;
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| ()));
    let outcome = catch_unwind(AssertUnwindSafe(|| traffic.run(1)));
    std::panic::set_hook(hook);
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"wrong data"));
}

fn refusal(bed: &Bed) -> String {
    let mut traffic = start(bed, false);
    let kind = MemoryKind::DmaBuf { file: -1, offset: 0 };
    // SAFETY: no device takes a descriptor of -1.
    let refused =
        unsafe { traffic.receiver.connection.register(Memory { address: 0, bytes: 1, kind }) };
    traffic.run(10);
    refused.unwrap_err().message
}

pub fn a_refusal_says_why_and_leaves_the_connection_usable(bed: &Bed) {
    bed.sysfs().set("rxe1a", "lacks_dma_buf", "");
    let (_, net) = bed.host('a', "");
    let [first, second] = [0, 1].map(|index| &net.devices()[index].gpu_direct);
    assert!(first.dma_buf && !first.peer_memory && !second.dma_buf);
    assert!(second.reason.contains("driver does not take it"));
    let (_, net) = bed.host('a', "NCCL_DMABUF_ENABLE=0");
    let found = &net.devices()[0].gpu_direct;
    assert!(!found.dma_buf && found.reason.contains("NCCL_DMABUF_ENABLE=0"));
    assert!(refusal(bed).contains("rxe0b:1 refuses 1 bytes of GPU memory: ibv_reg_dmabuf_mr"));
}

pub fn a_spare_that_refuses_is_done_without(bed: &Bed) {
    bed.sysfs().set("rxe1b", "refuses_gpu", "");
    let patience = "OXCCL_IB_PATIENCE=1";
    let ((_, from), (host, to)) = (bed.host('a', patience), bed.host('b', patience));
    let mut traffic = Traffic::new(&*from, &*to, 4, true).unwrap();
    traffic.run(20);
    assert!(traffic.run_with(400, || bed.set_link(0, false)).is_err());
    assert!((host.said(Level::Warning) + &host.said(Level::Info)).contains("rxe1b:1 refuses"));
}

pub fn soft_roce_says_that_it_has_none(bed: &Bed) {
    let (_, net) = bed.host('a', "NCCL_DMABUF_ENABLE=1");
    let found = &net.devices()[0].gpu_direct;
    assert!(!found.dma_buf && !found.peer_memory, "{found:?}");
    assert!(refusal(bed).contains("not supported"));
}
