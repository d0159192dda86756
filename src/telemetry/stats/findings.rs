//! Plain statements about what is wrong, and those that rest on requests' outcomes alone.
//!
//! Each rests on several measurements in the window, so a healthy or idle fleet has none.

use std::sync::Arc;

use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

use crate::{
    fleet::{InstanceId, ModelReadiness, Readiness},
    telemetry::counters::model::{Count, ModelCounts},
};

/// Fewer bad cases than this may be chance.
pub const ENOUGH_CASES: u64 = 5;
const FAILING_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr, VariantArray)]
#[serde(into = "&'static str")]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    PrefillBound,
    DecodeBound,
    PastTargets,
    SlowInstance,
    HandoffsMissing,
    Failing,
    NotServing,
    BadPair,
    OverQuota,
    RigidSplit,
    KvEventsBroken,
    KvEventsOff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Critical,
    Warning,
}

impl Severity {
    /// `share` is that of the requests that suffer.
    pub fn of(share: f64) -> Self {
        match share >= 0.5 {
            true => Self::Critical,
            false => Self::Warning,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    /// Absent when it concerns an instance, whatever the model, or the whole fleet.
    pub model: Option<Arc<str>>,
    pub instance: Option<InstanceId>,
    pub message: String,
    pub advice: String,
}

/// For one model's counts, or without a model for the whole fleet's.
pub fn failing(model: Option<&Arc<str>>, counts: &ModelCounts) -> Option<Finding> {
    let within_quota = |count: u64| count.saturating_sub(counts[Count::OverQuota]);
    let (failed, rejected) = (counts[Count::Failed], within_quota(counts[Count::Rejected]));
    let share = worrying_share(
        failed + rejected,
        within_quota(counts.finished()),
        FAILING_SHARE,
    )?;
    Some(Finding {
        kind: FindingKind::Failing,
        severity: Severity::of(share),
        model: model.cloned(),
        instance: None,
        message: format!(
            "{} of requests got no answer: {failed} failed and {rejected} were rejected",
            percent(share)
        ),
        advice: "The failed requests name their causes.".to_owned(),
    })
}

pub fn over_quota(model: Option<&Arc<str>>, counts: &ModelCounts) -> Option<Finding> {
    let share = worrying_share(counts[Count::OverQuota], counts.finished(), FAILING_SHARE)?;
    Some(Finding {
        kind: FindingKind::OverQuota,
        severity: Severity::Warning,
        model: model.cloned(),
        instance: None,
        message: format!(
            "{} of requests were refused because their tenant was over its quota",
            percent(share)
        ),
        advice: "More instances would not help. `GET /tenants` shows whose they are.".to_owned(),
    })
}

pub fn not_serving(model: &Arc<str>, readiness: &ModelReadiness) -> Finding {
    let cause = readiness
        .reason
        .as_deref()
        .unwrap_or(match readiness.state {
            Readiness::OnlyPrefill | Readiness::EncodePrefill => "no decode instance is active",
            Readiness::OnlyDecode => "no prefill instance is active",
            Readiness::OnlyEncode => "no prefill or decode instance is active",
            _ => "no instance is active",
        });
    Finding {
        kind: FindingKind::NotServing,
        severity: Severity::Critical,
        model: Some(model.clone()),
        instance: None,
        message: format!("Requests get 503, because {cause}"),
        advice: "Resume or mend its instances, or start new ones.".to_owned(),
    }
}

pub fn worrying_share(bad: u64, all: u64, least: f64) -> Option<f64> {
    let share = bad as f64 / all.max(bad) as f64;
    (bad >= ENOUGH_CASES && share >= least).then_some(share)
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
