use std::panic::{AssertUnwindSafe, catch_unwind};

use oxccl_net::{Level, Memory, MemoryKind};

use crate::fail_over::goes_over;
use crate::fixture::Fixture;
use crate::traffic::Buffers::{self, Gpu, GpuWithScratch, Host};
use crate::traffic::{Traffic, describe};

fn start(fixture: &Fixture, buffers: Buffers) -> Traffic {
    Traffic::new(&*fixture.host('a', "").1, &*fixture.host('b', "").1, 8, buffers).unwrap()
}

pub fn data_is_there_after_the_flush_on_either_rail(fixture: &Fixture) {
    for buffers in [Gpu, GpuWithScratch] {
        let mut traffic = start(fixture, buffers);
        traffic.run_with(200, || fixture.set_link(0, false)).unwrap();
        assert!(goes_over(fixture, &mut traffic, 1));
        fixture.set_link(0, true);
        crate::traffic::wait_for("the first rail", || goes_over(fixture, &mut traffic, 0));
    }
    for words in ["rxe0a read dma-buf", "rxe0b wrote dma-buf", "rxe1b wrote dma-buf"] {
        assert!(fixture.journal().contains(words));
    }
}

/// Shows that the stand-in can tell.
pub fn data_is_not_there_without_the_flush(fixture: &Fixture) {
    let mut traffic = start(fixture, GpuWithScratch);
    traffic.receiver.flushes = false;
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| ()));
    let outcome = catch_unwind(AssertUnwindSafe(|| traffic.run(1)));
    std::panic::set_hook(hook);
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"wrong data"));
}

fn refusal(fixture: &Fixture) -> String {
    let mut traffic = start(fixture, Host);
    let kind = MemoryKind::DmaBuf { file: -1, offset: 0 };
    // SAFETY: no device takes a descriptor of -1.
    let refused =
        unsafe { traffic.receiver.connection.register(Memory { address: 0, bytes: 1, kind }) };
    traffic.run(10);
    refused.unwrap_err().message
}

pub fn a_refusal_says_why_and_leaves_the_connection_usable(fixture: &Fixture) {
    fixture.sysfs().set("rxe1a", "lacks_dma_buf", "");
    let (_, net) = fixture.host('a', "");
    let [first, second] = [0, 1].map(|index| &net.devices()[index].gpu_direct);
    assert!(first.dma_buf && !first.peer_memory && !second.dma_buf);
    assert!(second.reason.contains("driver does not take it"));
    let (_, net) = fixture.host('a', "NCCL_DMABUF_ENABLE=0");
    let found = &net.devices()[0].gpu_direct;
    assert!(!found.dma_buf && found.reason.contains("NCCL_DMABUF_ENABLE=0"));
    assert!(refusal(fixture).contains("rxe0b:1 refuses 1 bytes of GPU memory: ibv_reg_dmabuf_mr"));
}

pub fn a_spare_that_refuses_is_done_without(fixture: &Fixture) {
    fixture.sysfs().set("rxe1b", "refuses_gpu", "");
    let patience = "OXCCL_IB_PATIENCE=1";
    let ((_, from), (host, to)) = (fixture.host('a', patience), fixture.host('b', patience));
    let mut traffic = Traffic::new(&*from, &*to, 4, GpuWithScratch).unwrap();
    traffic.run(20);
    assert!(traffic.run_with(400, || fixture.set_link(0, false)).is_err());
    assert!((host.said(Level::Warning) + &host.said(Level::Info)).contains("rxe1b:1 refuses"));
}

pub fn a_spare_that_refuses_a_later_buffer_is_kept(fixture: &Fixture) {
    let ((_, from), (_, to)) = (fixture.host('a', ""), fixture.host('b', ""));
    let mut traffic = Traffic::new(&*from, &*to, 4, Gpu).unwrap();
    fixture.sysfs().set("rxe1b", "refuses_over_8_mib", "");
    let mut bytes = vec![0; 9 << 20];
    let (memory, _file) = describe(&mut bytes, Gpu);
    // SAFETY: it is refused.
    let refused = unsafe { traffic.receiver.connection.register(memory) };
    assert!(refused.unwrap_err().message.contains("rxe1b:1 refuses"));
    traffic.run_with(400, || fixture.set_link(0, false)).unwrap();
}

pub fn soft_roce_says_that_it_has_none(fixture: &Fixture) {
    let (_, net) = fixture.host('a', "NCCL_DMABUF_ENABLE=1");
    let found = &net.devices()[0].gpu_direct;
    assert!(!found.dma_buf && !found.peer_memory, "{found:?}");
    assert!(refusal(fixture).contains("not supported"));
}

pub fn a_flush_does_not_pass_relaxed_writes(fixture: &Fixture) {
    for (variables, buffers, order) in [
        ("", GpuWithScratch, "relaxed"),
        ("NCCL_IB_PCI_RELAXED_ORDERING=1", GpuWithScratch, "relaxed"),
        ("NCCL_IB_PCI_RELAXED_ORDERING=0", GpuWithScratch, "strict"),
        ("", Gpu, "strict"),
        ("NCCL_IB_PCI_RELAXED_ORDERING=1", Gpu, "strict"),
    ] {
        let before = fixture.journal().len();
        let [from, to] = ['a', 'b'].map(|end| fixture.host(end, variables).1);
        Traffic::new(&*from, &*to, 32, buffers).unwrap().run(100);
        let journal = fixture.journal().split_off(before);
        let written: Vec<_> = journal.lines().filter(|it| it.contains("wrote dma-buf")).collect();
        assert!(!written.is_empty() && written.iter().all(|it| it.ends_with(order)), "{journal}");
    }
}
