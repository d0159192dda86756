//! The findings that say which role a model is short of.

use std::sync::Arc;

use serde::Serialize;

use super::{
    findings::{Finding, FindingKind, Severity, failing, percent, worrying_share},
    window::Increase,
};
use crate::{
    fleet::{InstanceId, Role},
    schedule::{Settings, Split},
    telemetry::{
        clock::millis,
        config::TelemetryConfig,
        counters::{
            instances::InstanceCounts,
            model::{Count, ModelCounts},
        },
        snapshot::InstanceGroup,
    },
};

/// The share of requests that must miss a target before it is worth a word.
const WORRYING_SHARE: f64 = 0.1;
/// A P that is idle more than this is not what requests are waiting for.
const BUSY_SHARE: f64 = 0.5;
const FULL_KV: f64 = 0.9;
const MOSTLY_CACHED: f64 = 0.75;

/// Numbers of instances. Absent for a role that has none active.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Suggestion {
    #[serde(rename = "suggested_prefill")]
    pub prefill: Option<usize>,
    #[serde(rename = "suggested_decode")]
    pub decode: Option<usize>,
    #[serde(rename = "suggested_hybrid")]
    pub hybrid: Option<usize>,
}

/// The evidence that a role is short of instances, and the share of requests that suffer.
struct Shortage {
    message: String,
    share: f64,
}

/// What was measured of one model in the window.
pub struct Evidence<'a> {
    pub model: &'a Arc<str>,
    pub group: &'a InstanceGroup<'a>,
    pub counts: &'a ModelCounts,
    pub increase: &'a Increase,
    pub suggestion: Suggestion,
    pub config: &'a TelemetryConfig,
    pub settings: &'a Settings,
}

impl Evidence<'_> {
    pub fn diagnose(&self) -> Vec<Finding> {
        let (prefill, decode) = (self.prefill_shortage(), self.decode_shortage());
        let suggestion = self.suggestion;
        let rigid_split = self.rigid_split(prefill.is_some(), decode.is_some());
        let bound = |kind, role: Role, shortage: Option<Shortage>, suggested: Option<usize>| {
            let (Shortage { message, share }, suggested) = shortage.zip(suggested)?;
            let advice = match suggested > self.group.active(role).count() {
                true => format!("Add {role} instances: {suggested} are suggested."),
                false => format!(
                    "Add {role} instances if this lasts. So far, the load calls for no more."
                ),
            };
            Some(self.finding(kind, share, message, advice))
        };
        let mut findings = Vec::from_iter(failing(Some(self.model), self.counts));
        findings.extend(bound(
            FindingKind::PrefillBound,
            Role::Prefill,
            prefill,
            suggestion.prefill,
        ));
        findings.extend(bound(
            FindingKind::DecodeBound,
            Role::Decode,
            decode,
            suggestion.decode,
        ));
        if findings
            .iter()
            .all(|finding| finding.kind == FindingKind::Failing)
        {
            findings.extend(self.past_targets());
        }
        findings.extend(rigid_split);
        findings
    }

    fn finding(&self, kind: FindingKind, share: f64, message: String, advice: String) -> Finding {
        Finding {
            kind,
            severity: Severity::of(share),
            model: Some(self.model.clone()),
            instance: None,
            message,
            advice,
        }
    }

    fn worrying(&self, bad: Count, all: Count) -> Option<f64> {
        worrying_share(self.counts[bad], self.counts[all], WORRYING_SHARE)
    }

    fn late_first_tokens(&self) -> Option<Shortage> {
        let share = self.worrying(Count::PastTtftTarget, Count::FirstTokens)?;
        let target = millis(self.config.ttft_target);
        let message = format!(
            "{} of streams missed their target for the first token ({target} ms by default)",
            percent(share)
        );
        Some(Shortage { message, share })
    }

    fn slow_tokens(&self) -> Option<Shortage> {
        let share = self.worrying(Count::PastItlTarget, Count::Paced)?;
        let target = millis(self.config.itl_target);
        let message = format!(
            "{} of streams took over {target} ms a token",
            percent(share)
        );
        Some(Shortage { message, share })
    }

    /// How busy the P endpoints were while the model had any request at all.
    fn prefill_busy(&self) -> Option<f64> {
        let permille = self
            .counts
            .ratio(Count::PrefillBusyPermille, Count::ActiveSeconds);
        permille.map(|permille| permille / 1e3)
    }

    fn prefill_shortage(&self) -> Option<Shortage> {
        let share = self.worrying(Count::LatePrefills, Count::Prefills)?;
        let busy = self.prefill_busy().filter(|&busy| busy >= BUSY_SHARE)?;
        let message = format!(
            "{} of prefills ended past their target ({} ms by default), with prefill instances busy {} of the time",
            percent(share),
            millis(self.config.ttft_target),
            percent(busy)
        );
        // A P whose D has no room may wait with its prompt done, and look busy.
        self.full_decoders()
            .is_none()
            .then_some(Shortage { message, share })
    }

    fn decode_shortage(&self) -> Option<Shortage> {
        if self.counts[Count::Prefills] == 0 && self.group.active(Role::Hybrid).next().is_some() {
            return None;
        }
        self.slow_tokens()
            .or_else(|| self.full_decoders())
            .or_else(|| self.waiting_for_decoders())
    }

    fn full_decoders(&self) -> Option<Shortage> {
        let usage = self
            .group
            .kv_usage(&[Role::Decode])
            .filter(|&usage| usage >= FULL_KV)?;
        let preempts = self
            .of_role(Role::Decode)
            .any(|(_, counts)| counts.preemptions > 0);
        let late = self.worrying(Count::PastTtftTarget, Count::FirstTokens);
        let share = late.or(preempts.then_some(WORRYING_SHARE))?;
        let message = format!(
            "The decode instances' KV cache is {} full, and requests wait or are preempted",
            percent(usage)
        );
        Some(Shortage { message, share })
    }

    /// Lateness that prefill does not explain: it came after P was done, or in a queue while P idled.
    fn waiting_for_decoders(&self) -> Option<Shortage> {
        let counts = self.counts;
        let late_after_prefill = counts[Count::PastTtftTarget]
            .saturating_sub(counts[Count::LatePrefills])
            .saturating_sub(counts[Count::FirstTokens].saturating_sub(counts[Count::Prefills]));
        if let Some(share) = worrying_share(
            late_after_prefill,
            counts[Count::FirstTokens],
            WORRYING_SHARE,
        ) {
            let message = format!(
                "{} of first tokens were late although their prefill was not",
                percent(share)
            );
            return Some(Shortage { message, share });
        }
        let share = self.worrying(Count::LatePrefills, Count::Prefills)?;
        let queue_ms = counts.queue_wait.ms()?;
        let prefill_ms = counts.prefill_duration.ms()?;
        let message = format!(
            "Requests queued for {queue_ms:.0} ms on average while prefill instances had room"
        );
        (queue_ms > prefill_ms && self.prefill_busy()? < BUSY_SHARE)
            .then_some(Shortage { message, share })
    }

    fn past_targets(&self) -> Option<Finding> {
        let Shortage { message, share } =
            self.late_first_tokens().or_else(|| self.slow_tokens())?;
        let advice = "Add instances, or look at the slowest requests for a cause.".to_owned();
        Some(self.finding(FindingKind::PastTargets, share, message, advice))
    }

    /// Targets are missed, and serving some requests whole would help.
    fn rigid_split(&self, lacks_prefill: bool, lacks_decode: bool) -> Option<Finding> {
        let (counts, mut endpoints) = (self.counts, self.group.endpoints());
        if self.settings.prefill_decode_split == Split::Elastic
            || counts[Count::Prefills] == 0
            || !endpoints.any(|one| one.target.role == Role::Decode && one.target.serves_alone())
        {
            return None;
        }
        let has_room = |used: Option<f64>| used.filter(|&used| used < BUSY_SHARE).map(percent);
        let cached = counts.ratio(Count::PredictedCachedTokens, Count::PromptTokens);
        let message = if lacks_prefill
            && !lacks_decode
            && let Some(used) = has_room(self.group.decode_use())
        {
            format!("Prefill is the bottleneck, while decode instances are {used} used")
        } else if lacks_decode && let Some(used) = has_room(self.prefill_busy()) {
            format!("Decode is the bottleneck, while prefill instances are {used} busy")
        } else if (lacks_prefill || lacks_decode)
            && let Some(cached @ MOSTLY_CACHED..) = cached
        {
            let cached = percent(cached);
            format!("{cached} of prompt tokens are cached, so hand-offs move much to save little")
        } else {
            return None;
        };
        let advice =
            "Set prefill_decode_split to elastic, which lets either side serve whole requests.";
        Some(self.finding(FindingKind::RigidSplit, 0.0, message, advice.to_owned()))
    }

    fn of_role(&self, role: Role) -> impl Iterator<Item = (&InstanceId, InstanceCounts)> {
        let instances = self.group.active(role);
        instances.map(|instance| (&instance.id, self.increase.of_instance(&instance.id)))
    }
}
