//! The findings that name one instance.

use super::{
    findings::{ENOUGH_CASES, Finding, FindingKind, Severity},
    window::Increase,
};
use crate::{
    fleet::{InstanceId, Role},
    telemetry::{
        counters::instances::{InstanceCounts, TokenTime},
        snapshot::InstanceGroup,
    },
};

/// A slow instance takes this many times its peers' median, and is behind by a felt margin.
const SLOW_FACTOR: f64 = 2.0;
const FELT_PREFILL_MS: f64 = 50.0;
const FELT_GAP_MS: f64 = 10.0;

pub fn slow_instances(group: &InstanceGroup, role: Role, increase: &Increase) -> Vec<Finding> {
    let measured = |work: fn(InstanceCounts) -> TokenTime| -> Vec<(&InstanceId, TokenTime)> {
        let all = group
            .active(role)
            .map(|it| (&it.id, work(increase.of_instance(&it.id))));
        all.filter(|(_, work)| work.legs >= ENOUGH_CASES).collect()
    };
    let prefills = measured(|counts| counts.prefill);
    let decodes = measured(|counts| counts.decode);
    // Time per leg alone would accuse whoever drew the long prompts; per token, the short ones.
    let slow_per_token = outliers(&prefills, TokenTime::ms_per_token, 0.0);
    let slow_prefills = outliers(&prefills, TokenTime::ms_per_leg, FELT_PREFILL_MS)
        .into_iter()
        .filter(|(id, ..)| slow_per_token.iter().any(|(other, ..)| other == id))
        .map(|outlier| (outlier, "prefill"));
    let slow_decodes = outliers(&decodes, TokenTime::ms_per_token, FELT_GAP_MS)
        .into_iter()
        .map(|outlier| (outlier, "token"));
    slow_prefills
        .chain(slow_decodes)
        .map(|((id, own, usual), unit)| Finding {
            kind: FindingKind::SlowInstance,
            severity: Severity::Warning,
            model: None,
            instance: Some(id.clone()),
            message: format!(
                "{id} takes {own:.0} ms a {unit}, where its fellows take {usual:.0} ms"
            ),
            advice: "Look at its GPU and its log, or pause it.".to_owned(),
        })
        .collect()
}

/// Those far above the median, each with its own figure and that median.
fn outliers<'a>(
    peers: &[(&'a InstanceId, TokenTime)],
    figure: fn(&TokenTime) -> Option<f64>,
    margin: f64,
) -> Vec<(&'a InstanceId, f64, f64)> {
    let mut figures: Vec<_> = peers
        .iter()
        .filter_map(|(id, work)| Some((*id, figure(work)?)))
        .collect();
    figures.sort_by(|(_, one), (_, other)| one.total_cmp(other));
    let Some(&(_, median)) = figures.get(figures.len().saturating_sub(1) / 2) else {
        return Vec::new();
    };
    figures.retain(|&(_, own)| own > median * SLOW_FACTOR && own > median + margin);
    figures
        .into_iter()
        .map(|(id, own)| (id, own, median))
        .collect()
}

/// `decode` is the first of the `count` instances with which `prefill` fails.
pub fn bad_pair(prefill: &InstanceId, decode: &InstanceId, count: usize) -> Finding {
    let others = match count {
        1 => String::new(),
        _ => format!(" and {} more", count - 1),
    };
    Finding {
        kind: FindingKind::BadPair,
        severity: Severity::Warning,
        model: None,
        instance: Some(prefill.clone()),
        message: format!("Hand-offs from {prefill} to {decode}{others} fail, although each works with other instances"),
        advice: "If their versions or settings differ, give each kind its own `group`. Otherwise check the network between them.".to_owned(),
    }
}

/// One missing hand-off is no chance: it means that an engine is set up wrongly.
pub fn missing_handoffs(id: &InstanceId, counts: InstanceCounts) -> Option<Finding> {
    let missing = Some(counts.handoffs_missing).filter(|&missing| missing > 0)?;
    Some(Finding {
        kind: FindingKind::HandoffsMissing,
        severity: Severity::Critical,
        model: None,
        instance: Some(id.clone()),
        message: format!(
            "{id} returned no hand-off for {missing} of {} prefills, so decode computed those prompts again",
            counts.legs.max(missing)
        ),
        advice: "Check its KV connector and its protocol with `baton check`.".to_owned(),
    })
}
