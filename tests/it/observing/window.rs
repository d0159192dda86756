//! The figures of `/stats`, on paused time.

use std::time::Duration;

use baton::internals::{
    fleet::EngineGauges,
    telemetry::{Outcome, TelemetryConfig},
};
use serde_json::Value;
use tokio::time::sleep;

use super::model_fleet::{MODEL, ModelFleet, TOKENS, ms, now};

#[track_caller]
fn assert_near(figure: &Value, expected: f64) {
    let error = figure.as_f64().unwrap() / expected - 1.0;
    assert!(error.abs() < 0.07, "{figure} is not near {expected}");
}

#[tokio::test(start_paused = true)]
async fn steady_traffic_gives_the_figures_that_were_offered() {
    let fleet = ModelFleet::with(&[60], &[20]);

    fleet.offer(5, 90).await;

    let stats = fleet.stats();
    assert_near(&stats["window_seconds"], 58.0);
    for figures in [&stats, &stats["models"][MODEL]] {
        assert_near(&figures["request_arrival_rate"], 5.0);
        assert_near(&figures["throughput_tps"], f64::from(5 * TOKENS));
        assert_near(&figures["p50_ttft_ms"], 80.0);
        assert_near(&figures["p99_ttft_ms"], 80.0);
        assert_near(&figures["p50_itl_ms"], 20.0);
        assert_near(
            &figures["estimated_cost_per_1k"],
            1.0 / f64::from(5 * TOKENS),
        );
        assert_eq!(figures["mean_prompt_length"], 100.0);
        assert_eq!(figures["cache_hit_rate"], 0.25);
        assert_eq!(figures["slo_compliance_rate"], 1.0);
    }
    assert_near(&stats["instances"]["prefill-0"]["mean_prefill_ms"], 60.0);
    assert_near(&stats["instances"]["decode-0"]["mean_itl_ms"], 20.0);
    assert_eq!(stats["history"][30]["request_arrival_rate"], 5.0);
}

#[tokio::test(start_paused = true)]
async fn old_traffic_leaves_the_window_but_not_the_totals() {
    let fleet = ModelFleet::with(&[60], &[20]);
    fleet.offer(5, 2).await;

    sleep(Duration::from_secs(400)).await;

    let stats = fleet.stats();
    assert_eq!(stats["throughput_tps"], 0.0);
    for unknown in [
        "p50_ttft_ms",
        "slo_compliance_rate",
        "mean_prompt_length",
        "kv_cache_occupancy",
        "preemptions",
    ] {
        assert_eq!(stats.get(unknown), Some(&Value::Null), "{unknown}");
    }
    assert_eq!(stats["totals"]["served"], 10);
    assert_eq!(stats["history"].as_array().unwrap().len(), 300);
}

#[tokio::test(start_paused = true)]
async fn failures_and_clients_that_waited_in_vain_miss_the_targets() {
    let fleet = ModelFleet::with(&[60], &[20]);
    fleet.clone().serve().await;
    fleet.begin(None).finish(Outcome::Failed, 502, None, now());
    fleet
        .begin(None)
        .finish(Outcome::Rejected, 429, None, now());
    fleet
        .begin(None)
        .finish(Outcome::ClientError, 400, None, now());
    let patient = fleet.begin(None);
    sleep(ms(2500)).await;
    drop(patient);

    let stats = fleet.stats();
    assert_eq!(stats["slo_compliance_rate"], 0.25);
    assert_eq!(stats["totals"]["past_ttft_target"], 1);
}

#[tokio::test(start_paused = true)]
async fn engines_counters_are_read_as_growth_even_across_a_restart() {
    let fleet = ModelFleet::with(&[60], &[20]);
    for (preemptions, draft_tokens, accepted_tokens) in
        [(40, 1000, 100), (43, 1100, 180), (1, 100, 80)]
    {
        let gauges = EngineGauges {
            preemptions: Some(preemptions),
            draft_tokens: Some(draft_tokens),
            accepted_tokens: Some(accepted_tokens),
            ..EngineGauges::default()
        };
        fleet.report("decode-0", gauges);
        sleep(ms(1500)).await;
    }

    let stats = fleet.stats();
    assert_eq!(stats["preemptions"], 4);
    assert_eq!(stats["speculative_acceptance_rate"], 0.8);
}

#[tokio::test(start_paused = true)]
async fn with_records_and_the_window_off_only_metrics_and_totals_remain() {
    let config = TelemetryConfig {
        records: 0,
        window: Duration::ZERO,
        ..TelemetryConfig::default()
    };
    let fleet = ModelFleet::new(config, &[60], &[20]);
    fleet.clone().serve().await;
    let live = fleet.begin(Some("named"));
    assert_eq!(fleet.request("named")["status"], "pending");
    drop(live);

    assert_eq!(fleet.request("named"), Value::Null);
    assert_eq!(fleet.stats()["throughput_tps"], Value::Null);
    assert_eq!(fleet.stats()["totals"]["served"], 1);
    let counted = r#"baton_time_to_first_token_seconds_count{model="m"} 1"#;
    assert!(fleet.telemetry.metrics().contains(counted));
}

#[tokio::test(start_paused = true)]
async fn time_in_each_state_is_counted_between_scrapes() {
    let fleet = ModelFleet::with(&[60], &[20]);
    for (paused, millis) in [(false, 2500), (true, 250), (false, 1000)] {
        fleet
            .scheduler
            .update(|registry, _| registry.set_paused("decode-0", paused));
        sleep(ms(millis)).await;
    }

    let page = fleet.telemetry.metrics();
    let series = r#"baton_instance_state_seconds_total{instance_id="decode-0",role="decode""#;
    assert!(
        page.contains(&format!("{series},state=\"active\"}} 3.5\n")),
        "{page}"
    );
    assert!(
        page.contains(&format!("{series},state=\"paused\"}} 0.25\n")),
        "{page}"
    );
}
