//! Detection, from the answers that each kind of engine gives.

use serde_json::json;

use super::*;

const PLAIN_VLLM: &str = "vllm:num_requests_running{engine=\"0\"} 0";
const NIXL_VLLM: &str = include_str!("../../../../tests/captures/vllm-metrics.txt");

fn engine(owner: &str, metrics: &str) -> Findings {
    let mut findings = Findings {
        metrics: EngineMetrics::read(metrics),
        ..Findings::default()
    };
    let list = json!({"data": [{"id": "m", "owned_by": owner}]}).to_string();
    findings.read_models(list.as_bytes(), true).unwrap();
    findings
}

fn speaking(protocol: Protocol) -> Setting {
    Setting {
        protocol: Some(protocol),
        ..Setting::default()
    }
}

#[test]
fn real_model_lists_name_their_engines() {
    for (list, expected) in [
        (
            &include_bytes!("../../../../tests/captures/vllm-models.json")[..],
            Engine::Vllm,
        ),
        (
            include_bytes!("../../../../tests/captures/llama-models.json"),
            Engine::LlamaCpp,
        ),
    ] {
        let mut findings = Findings::default();
        findings.read_models(list, true).unwrap();

        let facts = findings.facts(Role::Hybrid, &Setting::default());
        assert_eq!(
            (facts.engine, &*facts.models[0].id),
            (expected, "distilbert/distilgpt2")
        );
        assert_eq!((facts.protocol, facts.warning), (None, None));
    }
}

#[test]
fn an_engine_that_says_what_it_is_draws_no_warning() {
    for (owner, metrics, protocol) in [
        ("vllm", NIXL_VLLM, Protocol::VllmNixl),
        ("sglang", "", Protocol::Sglang),
        ("tensorrt_llm", "", Protocol::Trtllm),
    ] {
        let facts = engine(owner, metrics).facts(Role::Prefill, &Setting::default());
        assert_eq!((facts.protocol, facts.warning), (Some(protocol), None));
    }
}

#[test]
fn nixl_is_assumed_aloud_when_nothing_tells() {
    for (owner, metrics) in [("vllm", ""), ("vllm", PLAIN_VLLM), ("someone", "")] {
        let facts = engine(owner, metrics).facts(Role::Decode, &Setting::default());
        assert_eq!(facts.protocol, Some(Protocol::VllmNixl));
        assert!(facts.warning.unwrap().starts_with("assuming vllm-nixl"));
    }
}

#[test]
fn a_configured_protocol_wins_and_a_contradiction_is_reported() {
    let facts = engine("sglang", "").facts(Role::Decode, &speaking(Protocol::VllmNixl));

    assert_eq!(facts.protocol, Some(Protocol::VllmNixl));
    assert!(facts.warning.unwrap().contains("looks like sglang"));
}

#[test]
fn the_default_bootstrap_port_is_asked_only_on_good_grounds() {
    let auto = Setting::default;
    let shared = Setting {
        shares_bootstrap_port: true,
        ..speaking(Protocol::VllmMooncake)
    };
    for (owner, metrics, role, setting, port) in [
        ("vllm", PLAIN_VLLM, Role::Prefill, auto(), Some(8998)),
        (
            "vllm",
            "",
            Role::Prefill,
            speaking(Protocol::VllmMooncake),
            Some(8998),
        ),
        (
            "vllm",
            "",
            Role::Prefill,
            Setting {
                bootstrap_port: Some(7),
                ..auto()
            },
            Some(7),
        ),
        ("vllm", "", Role::Prefill, auto(), None),
        ("vllm", NIXL_VLLM, Role::Prefill, auto(), None),
        ("vllm", PLAIN_VLLM, Role::Decode, auto(), None),
        (
            "vllm",
            PLAIN_VLLM,
            Role::Prefill,
            speaking(Protocol::VllmNixl),
            None,
        ),
        ("vllm", PLAIN_VLLM, Role::Prefill, shared, None),
        (
            "sglang",
            "",
            Role::Prefill,
            Setting {
                bootstrap_port: Some(7),
                ..auto()
            },
            None,
        ),
    ] {
        assert_eq!(
            engine(owner, metrics).mooncake_port(role, &setting),
            port,
            "{owner} {role} {setting:?}"
        );
    }
}

#[test]
fn an_answer_from_the_bootstrap_server_means_mooncake_and_new_ids_a_restart() {
    let mut findings = engine("vllm", PLAIN_VLLM);
    findings.read_engine_ids(br#"{"4": {"engine_id": "a"}, "5": {"engine_id": "b"}}"#);
    let before = findings.facts(Role::Prefill, &Setting::default());

    findings.read_engine_ids(br#"{"4": {"engine_id": "c"}, "5": {"engine_id": "d"}}"#);

    assert_eq!(
        (before.protocol, before.ranks),
        (Some(Protocol::VllmMooncake), Some(2))
    );
    assert_eq!(&*before.engine_ids[&1], "b");
    assert_ne!(
        findings.facts(Role::Prefill, &Setting::default()).boot_mark,
        before.boot_mark
    );
}

#[test]
fn a_decoder_follows_its_prefill_servers_unless_they_leave_a_choice() {
    use Protocol::{VllmMooncake, VllmNixl};
    for (metrics, fellows, protocol) in [
        ("", &[VllmMooncake][..], VllmMooncake),
        (PLAIN_VLLM, &[VllmNixl, VllmMooncake], VllmMooncake),
        ("", &[VllmNixl, VllmMooncake], VllmNixl),
        (NIXL_VLLM, &[VllmMooncake], VllmNixl),
    ] {
        let setting = Setting {
            fellows: fellows.iter().copied().collect(),
            ..Setting::default()
        };
        assert_eq!(
            engine("vllm", metrics)
                .facts(Role::Decode, &setting)
                .protocol,
            Some(protocol)
        );
    }
}

#[test]
fn sglang_gives_its_port_and_ranks_and_may_contradict_its_role() {
    let mut findings = engine("sglang", "");
    let info = json!({"disaggregation_mode": "decode", "disaggregation_bootstrap_port": 9001, "dp_size": 2, "attn_dp_size": 4});
    findings.server_info = serde_json::from_value(info).unwrap();

    let facts = findings.facts(Role::Prefill, &Setting::default());

    assert_eq!((facts.bootstrap_port, facts.ranks), (Some(9001), Some(8)));
    assert!(
        facts
            .warning
            .unwrap()
            .contains("--disaggregation-mode \"decode\"")
    );
}

#[test]
fn metrics_are_never_read_from_what_might_be_tensorrt_llm() {
    assert!(!engine("tensorrt_llm", "").may_scrape(&Setting::default()));
    assert!(!engine("someone", "").may_scrape(&speaking(Protocol::Trtllm)));
    assert!(!Findings::default().may_scrape(&Setting::default()));
    assert!(engine("vllm", "").may_scrape(&Setting::default()));
}

#[test]
fn neither_a_new_time_stamp_nor_a_bad_answer_changes_the_models() {
    let mut findings = engine("vllm", "");
    let known = findings.models.clone();

    findings
        .read_models(
            br#"{"data": [{"id": "m", "owned_by": "vllm", "created": 2}]}"#,
            false,
        )
        .unwrap();
    assert!(findings.read_models(b"<html>", false).is_err());
    assert!(findings.read_models(br#"{"data": []}"#, false).is_err());

    assert_eq!(findings.models, known);
}
