use std::sync::Arc;

use oxccl_net::{ErrorKind, Level};

use crate::fake_host::TestHost;
use crate::fixture::Fixture;
use crate::traffic::Buffers::Host;
use crate::traffic::{SLOT, Traffic, wait_for};

/// The sender's host, and traffic that has been flowing.
fn start(fixture: &Fixture, variables: &str) -> (Arc<TestHost>, Traffic) {
    let ((host, from), (_, to)) = (fixture.host('a', variables), fixture.host('b', variables));
    let mut traffic = Traffic::new(&*from, &*to, 8, Host).unwrap();
    traffic.run(7);
    (host, traffic)
}

/// Whether a round of every size goes over `rail`, and none of it over the other.
pub fn goes_over(fixture: &Fixture, traffic: &mut Traffic, rail: usize) -> bool {
    let before = [fixture.carried(rail), fixture.carried(1 - rail)];
    traffic.run(7);
    fixture.carried(rail) - before[0] > SLOT as u64 && fixture.carried(1 - rail) - before[1] < 4096
}

pub fn traffic_leaves_a_dead_rail_and_returns(fixture: &Fixture) {
    // Retries would take minutes, so only the port's event can move the traffic.
    let (host, mut traffic) = start(fixture, "NCCL_IB_QPS_PER_CONNECTION=2 NCCL_IB_TIMEOUT=23");
    for _ in 0..2 {
        traffic.run_with(100, || fixture.set_link(0, false)).unwrap();
        assert!(goes_over(fixture, &mut traffic, 1));
        fixture.set_link(0, true);
        wait_for("the first rail", || goes_over(fixture, &mut traffic, 0));
    }
    let warning = host.said(Level::Warning);
    assert!(warning.contains("from rxe0a:1 (198.51.100.1) to rxe0b:1 (198.51.100.2) is down"));
}

/// The sender's writes land, but it hears nothing of them.
pub fn a_rail_that_goes_silent_is_left(fixture: &Fixture) {
    let (_, mut traffic) = start(fixture, "");
    traffic.run_with(100, || fixture.silence("0b")).unwrap();
    assert!(goes_over(fixture, &mut traffic, 1));
    fixture.restore();
    wait_for("the first rail", || goes_over(fixture, &mut traffic, 0));
}

pub fn the_only_rail_may_flap(fixture: &Fixture) {
    let (host, mut traffic) = start(fixture, "OXCCL_IB_RAILS=1");
    std::thread::scope(|scope| {
        let flap = || {
            fixture.set_link(0, false);
            scope.spawn(|| {
                wait_for("the warning", || host.said(Level::Warning).contains("rail to return"));
                fixture.set_link(0, true);
            });
        };
        traffic.run_with(100, flap).unwrap();
    });
    assert!(host.said(Level::Info).contains("is up again"));
}

pub fn a_gid_may_move(fixture: &Fixture) {
    let (host, mut traffic) = start(fixture, "");
    let index = || {
        let ports = oxccl_net_verbs::describe(TestHost::new("NCCL_IB_HCA=rxe0a"), fixture.root());
        ports[0].usable.as_ref().unwrap().gid.index
    };
    let before = index();
    traffic.run_with(100, || fixture.move_gid()).unwrap();
    wait_for("the first rail", || {
        goes_over(fixture, &mut traffic, 0) && host.said(Level::Info).contains("is up again")
    });
    assert_ne!(index(), before);
}

pub fn with_no_rail_left_the_error_names_the_links(fixture: &Fixture) {
    let (_, mut traffic) = start(fixture, "OXCCL_IB_PATIENCE=1");
    let cut = || (0..2).for_each(|rail| fixture.set_link(rail, false));
    assert!(traffic.run_with(400, cut).is_err());
    let Traffic { sender, receiver } = &mut traffic;
    wait_for("both ends", || sender.send(999).is_err() & receiver.receive(999).is_err());
    for error in [sender.send(999).unwrap_err(), receiver.receive(999).unwrap_err()] {
        assert_eq!(error.kind, ErrorKind::Remote);
        for words in ["no rail is left", "from rxe0a:1", "to rxe1b:1 (198.51.100.6)"] {
            assert!(error.message.contains(words), "{error}");
        }
    }
}

pub fn an_idle_receiver_answers_for_lost_acknowledgements(fixture: &Fixture) {
    let (host, mut traffic) = start(fixture, "");
    traffic.receiver.receive(8).unwrap();
    fixture.sysfs().set("rxe0b", "ports/1/loss", "acknowledgements");
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert!(!traffic.sender.send(8).unwrap());
    wait_for("the receive", || traffic.receiver.receive(8).unwrap());
    wait_for("the send", || traffic.sender.send(8).unwrap());
    assert!(host.said(Level::Warning).contains("transport retry counter exceeded"));
    assert!(fixture.carried(1) < 128, "the message was sent again");
    traffic.run(20);
}

pub fn a_connection_opens_on_whichever_rail_works(fixture: &Fixture) {
    fixture.silence("0a");
    let (host, mut traffic) = start(fixture, "NCCL_IB_TIMEOUT=13");
    assert!(goes_over(fixture, &mut traffic, 1));
    assert!(host.said(Level::Warning).contains("rxe0b:1 (198.51.100.2) does not work"));
    fixture.silence("1a");
    let [from, to] =
        ['a', 'b'].map(|end| fixture.host(end, "NCCL_IB_TIMEOUT=13 OXCCL_IB_PATIENCE=0").1);
    let error = Traffic::new(&*from, &*to, 1, Host).err().unwrap();
    assert!(error.message.contains("rxe1b:1 (198.51.100.6) (transport retry"), "{error}");
}

pub fn traffic_flows_while_a_neighbour_is_awaited(fixture: &Fixture) {
    let (_, mut traffic) = start(fixture, "");
    traffic.run_with(20, || fixture.sysfs().set("rxe0b", "ports/1/loss", "neighbours")).unwrap();
    wait_for("the look-up", || {
        traffic.run(1);
        fixture.journal().contains("rxe0b awaits a neighbour")
    });
    assert!(goes_over(fixture, &mut traffic, 1));
    assert!(!fixture.journal().contains("gives up"), "traffic waited for the look-up");
    fixture.restore();
    wait_for("the first rail", || goes_over(fixture, &mut traffic, 0));
}
