//! Reads the window once, and gathers the findings and the suggested sizes of the models asked for.

use std::{
    collections::{BTreeMap, BTreeSet},
    ptr,
    sync::Arc,
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    cache_findings,
    findings::{self, Finding, FindingKind},
    instance_findings::{bad_pair, missing_handoffs, slow_instances},
    shortage::{Evidence, Suggestion},
    window::Increase,
};
use crate::{
    fleet::{InstanceId, Role, State},
    telemetry::{
        counters::model::ModelCounts,
        snapshot::{FleetSnapshot, InstanceGroup},
        state::TelemetryState,
    },
};

/// One cause can take out thousands of adapters, or spoil every pair. This many of each are listed.
const MOST_ALIKE: usize = 10;

pub struct Diagnosis<'a> {
    pub fleet: &'a FleetSnapshot,
    pub increase: Increase,
    /// Absent when the window is switched off, and then there is no finding and no suggestion.
    pub span: Option<Duration>,
    /// The worst first.
    pub findings: Vec<Finding>,
    pub suggestions: FxHashMap<&'a Arc<str>, Suggestion>,
}

impl<'a> Diagnosis<'a> {
    /// Of one model and its instances, or without one of everything.
    pub fn of(
        state: &TelemetryState,
        fleet: &'a FleetSnapshot,
        only: Option<&'a Arc<str>>,
    ) -> Self {
        let window = state.window.as_ref();
        let window =
            window.map(|window| window.lock().read(&state.models, &state.instances, fleet));
        let (increase, span) = window.unzip();
        let mut diagnosis = Self {
            fleet,
            increase: increase.unwrap_or_default(),
            span,
            findings: Vec::new(),
            suggestions: FxHashMap::default(),
        };
        if span.is_none() {
            return diagnosis;
        }
        if let Some(model) = only {
            diagnosis.examine_models(state, &[model]);
            diagnosis.examine_instances(&fleet.serving(model));
            let counts = diagnosis.increase.models.get(model);
            diagnosis
                .findings
                .extend(counts.and_then(|counts| findings::over_quota(Some(model), counts)));
        } else {
            diagnosis.examine_models(state, &Vec::from_iter(fleet.readiness.models.keys()));
            diagnosis.examine_instances(&fleet.whole());
            diagnosis.examine_all_requests();
        }
        diagnosis
            .findings
            .sort_by_key(|finding| (finding.severity, finding.instance.clone()));
        diagnosis
    }

    fn examine_models(&mut self, state: &TelemetryState, models: &[&'a Arc<str>]) {
        let (nothing, settings) = (ModelCounts::default(), state.scheduler.settings());
        let readiness = &self.fleet.readiness.models;
        let mut out = Vec::from_iter(models.iter().filter(|&&model| !readiness[model].runnable));
        // Those that clients are asking for come first.
        out.sort_by_cached_key(|&&model| !self.increase.models.contains_key(model));
        let out = out.into_iter().take(MOST_ALIKE);
        self.findings
            .extend(out.map(|&model| findings::not_serving(model, &readiness[model])));

        // Adapters share their instances, which are compared with each other only once.
        let (mut compared, mut slow) = (FxHashSet::default(), BTreeSet::new());
        for &model in models {
            let (group, sizes) = (&self.fleet.serving(model), state.scheduler.sizes(model));
            let base = group
                .endpoints()
                .next()
                .map(|first| &first.target.base_models);
            let base = base
                .filter(|all| !all.contains(model))
                .and_then(|all| all.first());
            let base = base.map(|name| self.fleet.serving(name));
            let suggest = |role: Role| {
                let active = Some(group.active(role).count()).filter(|&active| active > 0)?;
                // An adapter's sizes are its base model's, whose instances may not all have it.
                let of_base = base
                    .as_ref()
                    .map_or(active, |base| base.active(role).count().max(active));
                Some((sizes[role as usize].wanted(of_base) * active).div_ceil(of_base))
            };
            let suggestion = Suggestion {
                prefill: suggest(Role::Prefill),
                decode: suggest(Role::Decode),
                hybrid: suggest(Role::Hybrid),
            };
            let evidence = Evidence {
                model,
                group,
                counts: self.increase.models.get(model).unwrap_or(&nothing),
                increase: &self.increase,
                suggestion,
                config: &state.config,
                settings: &settings,
            };
            let mut found = evidence.diagnose();
            found.extend(cache_findings::mispredicted(
                model,
                evidence.group,
                evidence.counts,
            ));
            if compared.insert(Vec::from_iter(
                group.instances.iter().map(|&it| ptr::from_ref(it)),
            )) {
                for role in [Role::Prefill, Role::Decode, Role::Hybrid] {
                    found.extend(slow_instances(group, role, &self.increase));
                }
            }
            found.retain(|finding| finding.instance.clone().is_none_or(|id| slow.insert(id)));
            self.findings.extend(found);
            self.suggestions.insert(model, suggestion);
        }
    }

    fn examine_instances(&mut self, group: &InstanceGroup) {
        let mut refusers: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for [prefill, decode] in &self.fleet.bad_pairs {
            refusers.entry(prefill).or_default().insert(decode);
        }
        let ids = group.instances.iter().map(|instance| &instance.id);
        let bad_pairs = ids.clone().filter_map(|id| {
            let decodes = refusers.get(id)?;
            Some(bad_pair(id, decodes.first()?, decodes.len()))
        });
        self.findings.extend(bad_pairs.take(MOST_ALIKE));
        let deaf = group.instances.iter().filter_map(|instance| {
            let own = self.fleet.endpoints_of(instance).iter();
            let mut active = own.filter(|endpoint| endpoint.state == State::Active);
            active.find_map(cache_findings::broken_events)
        });
        self.findings.extend(deaf.take(MOST_ALIKE));
        self.findings
            .extend(ids.filter_map(|id| missing_handoffs(id, self.increase.of_instance(id))));
    }

    /// Failures may have no known model, or be spread too thinly for any one model to show them.
    fn examine_all_requests(&mut self) {
        let counts = self.increase.of_all_models();
        let overall = findings::failing(None, &counts).filter(|overall| {
            let says_as_much = |found: &Finding| {
                found.kind == FindingKind::Failing && found.severity <= overall.severity
            };
            !self.findings.iter().any(says_as_much)
        });
        self.findings.extend(overall);
        self.findings.extend(findings::over_quota(None, &counts));
    }

    pub fn suggestion(&self, model: &Arc<str>) -> Suggestion {
        self.suggestions.get(model).copied().unwrap_or_default()
    }

    /// Each instance counts once, scaled as the neediest of its models would have it.
    pub fn suggestion_for_fleet(&self) -> Suggestion {
        let sum = |role, suggested: fn(&Suggestion) -> Option<usize>| {
            let mut factors: FxHashMap<&InstanceId, f64> = FxHashMap::default();
            for (model, suggestion) in &self.suggestions {
                let active = Vec::from_iter(self.fleet.serving(model).active(role));
                for instance in &active {
                    let factor = factors.entry(&instance.id).or_default();
                    *factor =
                        factor.max(suggested(suggestion).unwrap_or(0) as f64 / active.len() as f64);
                }
            }
            (!factors.is_empty()).then(|| factors.values().sum::<f64>().round() as usize)
        };
        Suggestion {
            prefill: sum(Role::Prefill, |suggestion| suggestion.prefill),
            decode: sum(Role::Decode, |suggestion| suggestion.decode),
            hybrid: sum(Role::Hybrid, |suggestion| suggestion.hybrid),
        }
    }
}
