//! The registry, health and readiness, driven by a clock that the tests step.

use std::time::{Duration, Instant};

use super::*;
use crate::protocol::Protocol;

struct Fleet {
    registry: Registry,
    now: Instant,
}

/// The first letter of an id gives its role.
fn spec(id: &str) -> InstanceSpec {
    let role = Role::ALL
        .into_iter()
        .find(|role| role.name()[..1] == id[..1])
        .unwrap();
    InstanceSpec {
        models: vec!["m".into()],
        ..InstanceSpec::new(id.parse().unwrap(), role, vec![address(id).into()])
    }
}

fn address(id: &str) -> Address {
    format!("{id}:8000").parse().unwrap()
}

fn refused() -> Probe {
    Probe::Failed("refused".into())
}

impl Fleet {
    fn of(ids: &[&str]) -> Self {
        let registry = Registry::new(HealthConfig::default(), Some(Protocol::VllmNixl));
        let mut fleet = Self {
            registry,
            now: Instant::now(),
        };
        for id in ids {
            fleet.activate(spec(id));
        }
        fleet
    }

    fn register(&mut self, spec: InstanceSpec) -> Registered {
        self.registry.register(spec, Source::Api).unwrap()
    }

    fn activate(&mut self, spec: InstanceSpec) {
        let id = spec.id.clone();
        self.register(spec);
        self.probe(&id, Probe::Passed, 1);
    }

    fn probe(&mut self, id: &str, probe: Probe, times: usize) {
        for _ in 0..times {
            self.registry.probed(id, &address(id), &probe, self.now);
        }
    }

    /// Lets time pass, and ends with the probe that notices.
    fn wait(&mut self, id: &str, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.probe(id, Probe::Passed, 1);
    }

    fn report(&mut self, id: &str, verdict: Verdict, times: usize) {
        for _ in 0..times {
            self.registry.report(self.key(id), verdict, self.now);
        }
    }

    /// It is the leg of `failed` that reports the failure.
    fn fail_hand_offs(&mut self, partner: &str, failed: &str, times: usize) {
        for _ in 0..times {
            self.report(failed, Verdict::FailedWith(self.key(partner)), 1);
            self.report(partner, Verdict::PartnerFailed(self.key(failed)), 1);
        }
    }

    fn lease(&mut self, id: &str) -> EndpointKey {
        let key = self.key(id);
        self.registry.change_load(key, |load| load.requests += 1);
        key
    }

    fn release(&mut self, key: EndpointKey) {
        self.registry.change_load(key, |load| load.requests -= 1);
    }

    fn endpoints(&self, id: &str) -> Vec<&Endpoint> {
        self.registry
            .endpoints_of(self.registry.instance(id).unwrap())
            .collect()
    }

    fn key(&self, id: &str) -> EndpointKey {
        self.endpoints(id)[0].key()
    }

    fn state(&self, id: &str) -> State {
        self.registry.state_of(self.registry.instance(id).unwrap())
    }

    fn readiness(&self) -> FleetReadiness {
        FleetReadiness::of(&self.registry, false)
    }

    fn row(&self) -> (&'static str, bool, bool) {
        let best = self.readiness().best;
        (best.state.name(), best.ready, best.runnable)
    }
}

mod readiness {
    use super::*;

    #[test]
    fn the_first_matching_row_wins() {
        for (ids, row) in [
            (&["e", "p", "d"][..], ("required_met_epd", true, true)),
            (&["e", "p", "d", "h"], ("required_met_epd", true, true)),
            (&["p", "d"], ("required_met", true, true)),
            (&["h"], ("required_met", true, true)),
            (&["e", "h"], ("required_met", true, true)),
            (&["e", "p"], ("encode_prefill", false, true)),
            (&["p"], ("only_prefill", false, true)),
            (&["e", "d"], ("only_decode", false, false)),
            (&["e"], ("only_encode", false, false)),
            (&[], ("none", false, false)),
        ] {
            assert_eq!(Fleet::of(ids).row(), row, "{ids:?}");
        }
    }

    #[test]
    fn a_p_and_a_d_that_cannot_pair_say_what_differs() {
        let other_protocol = InstanceSpec {
            protocol: Some(Protocol::Trtllm),
            ..spec("d")
        };
        let other_group = InstanceSpec {
            group: Some("blue".into()),
            ..spec("d")
        };
        for (decode, difference) in [(other_protocol, "trtllm"), (other_group, "blue")] {
            let mut fleet = Fleet::of(&["p"]);
            fleet.activate(decode);

            assert_eq!(fleet.row(), ("unknown", false, false));
            assert!(fleet.readiness().best.reason.unwrap().contains(difference));
        }
    }

    #[test]
    fn an_sglang_p_cannot_run_alone() {
        let mut fleet = Fleet::of(&[]);
        fleet.activate(InstanceSpec {
            protocol: Some(Protocol::Sglang),
            ..spec("p")
        });

        assert_eq!(fleet.row(), ("only_prefill", false, false));
    }

    #[test]
    fn a_d_is_runnable_when_the_settings_let_it_serve_alone() {
        assert!(
            FleetReadiness::of(&Fleet::of(&["d"]).registry, true)
                .best
                .runnable
        );
    }

    #[test]
    fn each_model_is_judged_apart_and_the_best_is_shown() {
        let mut fleet = Fleet::of(&["d"]);
        fleet.activate(InstanceSpec {
            models: vec!["other".into()],
            ..spec("p")
        });

        let readiness = fleet.readiness();
        assert_eq!(readiness.models["m"].state, Readiness::OnlyDecode);
        assert_eq!(readiness.best.state, Readiness::OnlyPrefill);
        assert!(readiness.best.reason.unwrap().contains("different models"));
    }

    #[test]
    fn only_active_instances_count_but_their_model_stays_known() {
        let mut fleet = Fleet::of(&["h-paused", "h-dead", "h-draining"]);
        fleet.register(spec("h-pending"));
        fleet.registry.set_paused("h-paused", true);
        fleet.probe("h-dead", refused(), 3);
        fleet.lease("h-draining");
        fleet.registry.remove("h-draining");

        assert_eq!(fleet.readiness().models["m"].state, Readiness::Empty);
    }
}

mod probes {
    use super::*;

    #[test]
    fn the_first_probe_decides_at_once() {
        for (probe, state) in [
            (Probe::Passed, State::Active),
            (refused(), State::Unhealthy),
        ] {
            let mut fleet = Fleet::of(&[]);
            fleet.register(spec("h"));
            assert_eq!(fleet.state("h"), State::Pending);

            fleet.probe("h", probe, 1);

            assert_eq!(fleet.state("h"), state);
        }
    }

    #[test]
    fn it_takes_three_failures_in_a_row_to_leave_and_two_passes_to_return() {
        let mut fleet = Fleet::of(&["h"]);
        fleet.probe("h", refused(), 2);
        fleet.probe("h", Probe::Passed, 1);
        fleet.probe("h", refused(), 2);
        assert_eq!(fleet.state("h"), State::Active);

        fleet.probe("h", refused(), 1);
        fleet.probe("h", Probe::Passed, 1);
        assert_eq!(fleet.state("h"), State::Unhealthy);
        assert_eq!(fleet.endpoints("h")[0].problem(), Some("refused"));

        fleet.probe("h", Probe::Passed, 1);
        assert_eq!(fleet.state("h"), State::Active);
        assert_eq!(
            fleet.endpoints("h")[0].restarts(),
            1,
            "its cache may be gone"
        );
    }

    #[test]
    fn a_time_out_counts_only_while_nothing_is_being_served() {
        let mut fleet = Fleet::of(&["h"]);
        fleet.report("h", Verdict::Served, 1);
        fleet.probe("h", Probe::TimedOut, 10);
        assert_eq!(fleet.state("h"), State::Active);

        fleet.now += Duration::from_secs(3);
        fleet.probe("h", Probe::TimedOut, 3);
        assert_eq!(fleet.state("h"), State::Unhealthy);
    }

    #[test]
    fn routine_probes_and_readings_change_neither_load_nor_version() {
        let mut fleet = Fleet::of(&["h"]);
        fleet
            .registry
            .learn("h", &address("h"), EngineFacts::default());
        fleet.lease("h");
        let version = fleet.registry.version();

        fleet.probe("h", Probe::Passed, 30);
        fleet
            .registry
            .learn("h", &address("h"), EngineFacts::default());
        fleet
            .registry
            .scraped("h", &address("h"), |_| EngineGauges {
                running: Some(9),
                ..Default::default()
            });

        assert_eq!(
            (
                fleet.endpoints("h")[0].load().requests,
                fleet.registry.version()
            ),
            (1, version)
        );
    }

    #[test]
    fn a_new_boot_mark_is_a_restart() {
        let mut fleet = Fleet::of(&["h"]);
        let restarts = [None, Some(1), Some(1), Some(2)].map(|boot_mark| {
            fleet.registry.learn(
                "h",
                &address("h"),
                EngineFacts {
                    boot_mark,
                    ..Default::default()
                },
            );
            fleet.endpoints("h")[0].restarts()
        });

        assert_eq!(restarts, [0, 0, 0, 1]);
    }
}

mod ejection {
    use super::*;

    #[test]
    fn failing_requests_eject_an_endpoint_whose_probes_pass() {
        let mut fleet = Fleet::of(&["h"]);
        fleet.report("h", Verdict::Failed, 2);
        fleet.report("h", Verdict::Served, 1);
        fleet.report("h", Verdict::Failed, 2);
        assert_eq!(fleet.state("h"), State::Active);

        fleet.report("h", Verdict::Failed, 1);
        fleet.probe("h", Probe::Passed, 5);

        assert_eq!(fleet.state("h"), State::Unhealthy);
    }

    #[test]
    fn each_failed_trial_doubles_the_wait_up_to_a_limit() {
        let mut fleet = Fleet::of(&["h"]);
        fleet.report("h", Verdict::Failed, 3);

        for seconds in [5, 10, 20, 40, 60, 60] {
            fleet.wait("h", seconds - 1);
            assert_eq!(fleet.state("h"), State::Unhealthy);
            fleet.wait("h", 1);
            assert!(fleet.state("h") == State::Active && fleet.endpoints("h")[0].is_on_trial());
            fleet.report("h", Verdict::Failed, 1);
        }
    }

    #[test]
    fn a_passed_trial_restores_full_trust() {
        let mut fleet = Fleet::of(&["h"]);
        fleet.report("h", Verdict::Failed, 3);
        fleet.wait("h", 5);

        fleet.report("h", Verdict::Served, 1);
        fleet.report("h", Verdict::Failed, 2);

        assert!(fleet.state("h") == State::Active && !fleet.endpoints("h")[0].is_on_trial());
    }

    #[test]
    fn an_engine_that_was_down_returns_without_a_trial() {
        let mut fleet = Fleet::of(&["h"]);
        fleet.report("h", Verdict::Failed, 3);
        fleet.probe("h", refused(), 3);

        fleet.probe("h", Probe::Passed, 2);

        assert!(fleet.state("h") == State::Active && !fleet.endpoints("h")[0].is_on_trial());
    }

    #[test]
    fn a_p_that_fails_with_every_d_is_blamed() {
        let mut fleet = Fleet::of(&["p0", "p1", "d0", "d1"]);

        fleet.fail_hand_offs("p0", "d0", 3);
        assert_eq!(
            ["p0", "d0"].map(|id| fleet.state(id)),
            [State::Active; 2],
            "either may be at fault"
        );
        fleet.fail_hand_offs("p0", "d1", 1);

        assert_eq!(
            ["p0", "d0", "d1"].map(|id| fleet.state(id)),
            [State::Unhealthy, State::Active, State::Active]
        );
    }

    #[test]
    fn a_d_is_blamed_when_its_p_serves_others() {
        let mut fleet = Fleet::of(&["p0", "p1", "d0", "d1"]);
        fleet.fail_hand_offs("p0", "d0", 2);

        fleet.report("p0", Verdict::Served, 1);
        fleet.fail_hand_offs("p0", "d0", 1);

        assert_eq!(
            ["p0", "d0"].map(|id| fleet.state(id)),
            [State::Active, State::Unhealthy]
        );
    }

    #[test]
    fn the_only_p_is_blamed_when_its_own_leg_fails_with_every_d() {
        let mut fleet = Fleet::of(&["p", "d0", "d1"]);

        for decode in ["d0", "d1", "d0", "d1", "d0", "d1"] {
            fleet.fail_hand_offs(decode, "p", 1);
        }

        assert_eq!(
            ["p", "d0", "d1"].map(|id| fleet.state(id)),
            [State::Unhealthy, State::Active, State::Active]
        );
    }

    #[test]
    fn of_two_that_only_ever_fail_together_the_one_whose_leg_fails_leaves() {
        let mut fleet = Fleet::of(&["p0", "p1", "d0", "d1"]);

        fleet.fail_hand_offs("p0", "d0", 6);

        assert_eq!(
            ["p0", "d0"].map(|id| fleet.state(id)),
            [State::Active, State::Unhealthy]
        );
    }

    #[test]
    fn a_burst_of_failures_with_one_of_several_ps_spares_the_only_d() {
        let mut fleet = Fleet::of(&["p0", "p1", "d"]);

        fleet.fail_hand_offs("p0", "d", 20);

        assert_eq!(fleet.state("d"), State::Active);
    }

    #[test]
    fn a_lone_pair_that_keeps_failing_leaves_its_p_to_serve_alone() {
        let mut fleet = Fleet::of(&["p", "d"]);

        fleet.fail_hand_offs("p", "d", 3);

        assert_eq!(fleet.row(), ("only_prefill", false, true));
    }
}

mod registration {
    use super::*;

    #[test]
    fn registering_again_keeps_load_health_and_pause() {
        let mut fleet = Fleet::of(&["h"]);
        let key = fleet.lease("h");
        fleet.registry.set_paused("h", true);

        assert_eq!(fleet.register(spec("h")), Registered::Unchanged);
        assert_eq!(
            fleet.register(InstanceSpec {
                group: Some("blue".into()),
                ..spec("h")
            }),
            Registered::Changed
        );

        assert_eq!((fleet.key("h"), fleet.state("h")), (key, State::Paused));
        assert_eq!(fleet.endpoints("h")[0].load().requests, 1);
        fleet.registry.set_paused("h", false);
        assert_eq!(fleet.state("h"), State::Active);
    }

    #[test]
    fn a_removed_instance_drains_until_its_last_lease_ends() {
        let mut fleet = Fleet::of(&["h-busy", "h-idle"]);
        let leases = [fleet.lease("h-busy"), fleet.lease("h-busy")];

        assert!(fleet.registry.remove("h-busy") && fleet.registry.remove("h-idle"));
        fleet.release(leases[0]);
        assert_eq!(fleet.state("h-busy"), State::Draining);
        assert!(fleet.registry.instance("h-idle").is_none());

        fleet.release(leases[1]);
        assert_eq!(
            fleet.registry.instances().count() + fleet.registry.endpoints().count(),
            0
        );
    }

    #[test]
    fn registering_a_draining_instance_brings_it_back_with_its_load() {
        let mut fleet = Fleet::of(&["h"]);
        let lease = fleet.lease("h");
        fleet.registry.remove("h");

        fleet.register(spec("h"));
        assert_eq!(fleet.endpoints("h")[0].load().requests, 1);
        fleet.release(lease);

        assert_eq!(fleet.state("h"), State::Active);
    }

    #[test]
    fn a_replaced_server_drains_beside_its_successor() {
        let mut fleet = Fleet::of(&["h"]);
        let lease = fleet.lease("h");
        let states =
            |fleet: &Fleet| Vec::from_iter(fleet.endpoints("h").into_iter().map(Endpoint::state));

        fleet.register(InstanceSpec {
            endpoints: vec![address("new").into()],
            ..spec("h")
        });
        assert_eq!(states(&fleet), [State::Pending, State::Draining]);

        fleet.release(lease);
        assert_eq!(states(&fleet), [State::Pending]);
    }

    #[test]
    fn an_address_in_a_new_role_is_a_stranger() {
        let mut fleet = Fleet::of(&["p"]);
        fleet
            .registry
            .learn("p", &address("p"), EngineFacts::default());

        fleet.register(InstanceSpec {
            role: Role::Decode,
            ..spec("p")
        });

        assert_eq!(fleet.state("p"), State::Pending);
        assert!(
            fleet
                .registry
                .instance("p")
                .unwrap()
                .facts(&address("p"))
                .is_none()
        );
    }

    #[test]
    fn an_old_key_never_names_a_new_endpoint() {
        let mut fleet = Fleet::of(&["h0"]);
        let old = fleet.key("h0");
        fleet.registry.remove("h0");
        fleet.activate(spec("h1"));

        assert_eq!(fleet.key("h1").slot(), old.slot());
        assert!(fleet.registry.endpoint(old).is_none());
    }

    #[test]
    fn a_source_changes_only_its_own_instances() {
        let mut fleet = Fleet::of(&["h-api"]);
        fleet.registry.reconcile(Source::Dns, vec![spec("h-old")]);
        let rival = InstanceSpec {
            group: Some("blue".into()),
            ..spec("h-api")
        };

        let refused = fleet
            .registry
            .reconcile(Source::Dns, vec![spec("h-new"), rival]);

        assert_eq!((&*refused[0].id, refused[0].owner), ("h-api", Source::Api));
        let specs = Vec::from_iter(fleet.registry.instances().map(|known| known.spec().clone()));
        assert_eq!(specs, [spec("h-api"), spec("h-new")]);
    }

    #[test]
    fn what_is_configured_beats_what_is_detected() {
        let card = ModelCard {
            id: "detected".into(),
            json: "{}".into(),
        };
        let facts = EngineFacts {
            models: vec![card],
            ranks: Some(3),
            bootstrap_port: Some(1),
            ..Default::default()
        };
        let bare = InstanceSpec {
            models: Vec::new(),
            ..spec("p")
        };
        let configured = InstanceSpec {
            endpoints: vec!["p:8000,ranks=2,bootstrap_port=2".parse().unwrap()],
            ..spec("p")
        };

        for (spec, ranks, port, model) in [(bare, 3, 1, "detected"), (configured, 2, 2, "m")] {
            let mut fleet = Fleet::of(&[]);
            fleet.register(spec);
            fleet.registry.learn("p", &address("p"), facts.clone());

            let endpoints = fleet.endpoints("p");
            assert_eq!(endpoints.len(), ranks);
            assert_eq!(endpoints[1].target().bootstrap_port, Some(port));
            assert_eq!(
                endpoints[1].target().models,
                [std::sync::Arc::<str>::from(model)]
            );
        }
    }
}
