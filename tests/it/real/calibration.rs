//! A profile that was calibrated on a real vLLM against a live run on the same engine.

use baton::internals::{
    schedule::Policy,
    sim::{
        calibrate::calibrate,
        replay::{LiveTarget, Summary, Targets, Trace},
    },
};
use serde_json::json;

use super::published;
use crate::scheduling::replay::{play, scenario};

/// Forty requests at random times, five seconds apart on average, with text that no run has sent.
fn traffic() -> Trace {
    let (mut random, mut at) = (fastrand::Rng::with_seed(1), 0.0);
    let lines = (0..40).map(|_| {
        at -= 5000.0 * (1.0 - random.f64()).ln();
        let (input, output) = (random.u32(50..=800), random.u32(20..=100));
        let line = json!({"timestamp": at, "input_length": input, "output_length": output, "hash_ids": [fastrand::u64(..)]});
        format!("{line}\n")
    });
    Trace::read(String::from_iter(lines).as_bytes()).unwrap()
}

#[tokio::test]
#[ignore = "needs tests/real/vllm-plain.sh and a quiet machine, and takes minutes"]
async fn a_calibrated_profile_predicts_first_tokens_and_gaps_within_a_quarter() {
    let address = published("BATON_TEST_VLLM_PLAIN").parse().unwrap();
    let engine = LiveTarget::connect(address, None, None).await.unwrap();
    let targets = Targets {
        ttft_seconds: 5.0,
        itl_seconds: 0.1,
    };
    let (trace, mut scenario) = (traffic(), scenario(Policy::RoundRobin, 1.0));

    let calibration = calibrate(&engine, |_| ()).await.unwrap();
    (scenario.layout, scenario.profile) = ("1h".parse().unwrap(), calibration.profile());
    let predicted = play(&scenario, &trace);
    let (live, error) = engine.run(&trace, 1.0, targets, || ()).await;

    assert!(error.is_none(), "{error:?}");
    let means = |run: &Summary| [run.mean_ttft_seconds, run.mean_itl_seconds].map(Option::unwrap);
    let (predicted, live) = (means(&predicted), means(&live));
    println!("{calibration}First token and gap: predicted {predicted:.4?}, live {live:.4?}");
    for (predicted, live) in predicted.into_iter().zip(live) {
        assert!((predicted / live - 1.0).abs() < 0.25);
    }
}
