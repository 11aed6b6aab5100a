//! The transport through its public interface. `OXCCL_TEST_RDMA` names the fixture:
//! `make verbs-test` gives `stand-in`, and `make rdma-test` gives `soft-roce`. With neither, all
//! tests are skipped.

mod cabling;
mod connections;
mod fail_over;
mod fake_host;
mod fixture;
mod gpu_direct;
mod spreading;
mod traffic;

use fixture::Fixture;
use libtest_mimic::{Arguments, Trial};

macro_rules! cases {
    ($($test:path),* $(,)?) => { [$((stringify!($test), $test as fn(&Fixture))),*] };
}

fn main() {
    let anywhere = cases![
        connections::messages_arrive_in_order_on_one_pair_or_several,
        connections::a_host_connects_to_itself,
        connections::a_late_receiver_fails_nobody,
        connections::a_finished_send_outlives_its_sender,
        connections::misuse_is_an_error,
        connections::a_forked_child_releases_nothing,
        connections::nothing_leaks,
        fail_over::traffic_leaves_a_dead_rail_and_returns,
        fail_over::a_rail_that_goes_silent_is_left,
        fail_over::the_only_rail_may_flap,
        fail_over::a_gid_may_move,
        fail_over::with_no_rail_left_the_error_names_the_links,
        spreading::pieces_survive_a_rail_that_dies,
    ];
    let stand_in = cases![
        cabling::rails_on_subnets_of_their_own_need_no_setting,
        cabling::infiniband_rails_with_one_prefix_need_no_setting,
        cabling::the_subnet_decides_and_not_the_index,
        cabling::routed_rails_are_crossed_unless_that_is_forbidden,
        cabling::a_crossing_that_fails_is_warned_of_with_the_remedy,
        cabling::a_connection_opens_before_an_unknown_route_is_tried,
        cabling::an_unknown_route_is_tried_though_the_known_one_is_silent,
        cabling::another_rails_port_that_refuses_gpu_memory_is_passed_over,
        cabling::the_other_rails_ports_are_checked_for_gpu_memory,
        cabling::ports_of_another_kind_are_passed_over,
        cabling::ports_that_cannot_meet_are_named,
        cabling::a_cards_ports_share_the_traffic_and_one_may_die,
        cabling::a_groups_cards_share_the_traffic_and_one_may_die,
        cabling::ports_are_merged_only_if_equal_and_allowed,
        connections::no_secret_crosses_the_side_channel,
        connections::settings_reach_the_queue_pairs,
        connections::infiniband_goes_by_lid_and_not_to_roce,
        fail_over::an_idle_receiver_answers_for_lost_acknowledgements,
        fail_over::traffic_flows_while_a_neighbour_is_awaited,
        fail_over::a_connection_opens_on_whichever_rail_works,
        gpu_direct::data_is_there_after_the_flush_on_either_rail,
        gpu_direct::data_is_not_there_without_the_flush,
        gpu_direct::a_flush_does_not_pass_relaxed_writes,
        gpu_direct::a_refusal_says_why_and_leaves_the_connection_usable,
        gpu_direct::a_spare_that_refuses_is_done_without,
        gpu_direct::a_spare_that_refuses_a_later_buffer_is_kept,
        spreading::adaptive_routing_sends_plain_writes_and_then_a_notice,
        spreading::a_message_is_split_over_the_pairs,
        spreading::pieces_may_arrive_in_any_order,
        spreading::sends_and_receives_have_their_own_number_of_pairs,
        spreading::the_ends_use_the_ece_options_that_both_have,
        spreading::a_sender_that_cannot_set_ece_offers_none,
        spreading::an_ionic_card_uses_both_of_its_pipelines,
    ];
    let soft_roce = cases![gpu_direct::soft_roce_says_that_it_has_none];

    let fixture = std::env::var("OXCCL_TEST_RDMA").unwrap_or_default();
    let (simulated, real) = (fixture == "stand-in", fixture == "soft-roce");
    let groups = [(&anywhere[..], simulated || real), (&stand_in, simulated), (&soft_roce, real)];
    let mut trials = Vec::new();
    for (cases, runs) in groups {
        for &(name, test) in cases {
            let trial = Trial::test(name, move || {
                let fixture = if real { Fixture::SoftRoce } else { Fixture::stand_in() };
                fixture.restore();
                test(&fixture);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!runs));
        }
    }
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit();
}
