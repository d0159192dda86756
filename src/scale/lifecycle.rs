//! Brings each engine's stage in line with what its platform and its probes say. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use super::{
    config::{LauncherKind, PoolConfig},
    launcher::{Launched, Phase, Sighting},
    ledger::{Launch, Ledger, PoolRecord, Stage},
};
use crate::fleet::{InstanceId, State};

/// An engine that fails its probes for this long is replaced.
const UNHEALTHY_FOR: Duration = Duration::from_secs(60);
/// An engine that has served for this long ends its pool's run of failures.
const PROVEN_AFTER: Duration = Duration::from_secs(60);
/// An ended engine is remembered for its log, and in case a submission shows up late.
const STOPPED_REMEMBERED: Duration = Duration::from_secs(600);
const FAILED_REMEMBERED: Duration = Duration::from_secs(24 * 3600);
const ENDED_PER_POOL: usize = 32;
/// A drained Pod that its controller has not removed by then is taken back.
const REMOVED_WITHIN: Duration = Duration::from_secs(120);

/// What is known in one round, apart from the platforms' answers.
pub struct Round {
    pub now: SystemTime,
    /// Of the launched engines that this replica has registered.
    pub states: BTreeMap<InstanceId, State>,
    /// Those that any replica has.
    pub registered: BTreeSet<InstanceId>,
}

#[derive(Default)]
pub struct Changes {
    /// Each with whether it had ever served.
    pub failed: Vec<(InstanceId, bool)>,
    pub forgotten: Vec<InstanceId>,
}

impl Round {
    /// `config` is absent for a pool that has left the configuration.
    pub fn follow(
        &self,
        ledger: &mut Ledger,
        (kind, pool): (LauncherKind, &str),
        config: Option<&PoolConfig>,
        sighting: &Sighting,
        changes: &mut Changes,
    ) {
        for found in sighting
            .engines
            .values()
            .filter(|it| it.phase != Phase::Ended)
        {
            ledger
                .engines
                .entry(found.id.clone())
                .or_insert_with(|| Launch {
                    pool: pool.to_owned(),
                    launcher: kind,
                    serves: None,
                    launched_at: (found.phase == Phase::Pending).then_some(self.now),
                    stage: Stage::Pending,
                    since: self.now,
                    reason: None,
                });
        }
        let is_own = |launch: &Launch| launch.pool == pool && launch.launcher == kind;
        let is_busy = |(id, launch): (&InstanceId, &Launch)| {
            is_own(launch) && launch.stage == Stage::Draining && self.registered.contains(id)
        };
        // A workload may remove only its last Pods, so those that drain go together.
        let must_wait = kind == LauncherKind::Kubernetes && ledger.engines.iter().any(is_busy);
        let record = ledger.pools.entry(pool.to_owned()).or_default();
        let mut last_failure = record.failures.as_ref().map(|it| it.last_at);
        let mut ended = Vec::new();
        for (id, launch) in ledger
            .engines
            .iter_mut()
            .filter(|(_, launch)| is_own(launch))
        {
            let found = sighting.engines.get(id);
            let before = launch.stage;
            let is_drained = !must_wait && !self.registered.contains(id);
            if let Some((stage, reason)) =
                self.next_stage(launch, found, config, last_failure, sighting, is_drained)
            {
                launch.enter(stage, reason, self.now);
            }
            match (before, launch.stage) {
                (Stage::Failed, _) => {}
                (_, Stage::Failed) => {
                    // One that was adopted, or taken back from a drain, has no launch time.
                    let has_served = matches!(before, Stage::Active | Stage::Unhealthy)
                        || launch.launched_at.is_none();
                    changes.failed.push((id.clone(), has_served));
                    last_failure = Some(self.now);
                }
                (Stage::Pending | Stage::Starting, Stage::Active) => {
                    self.note_startup(record, launch)
                }
                (Stage::Active, Stage::Active) if launch.age(self.now) >= PROVEN_AFTER => {
                    record
                        .failures
                        .take_if(|it| launch.launched_at > Some(it.last_at));
                }
                _ => {}
            }
            let is_present = found.is_some_and(|it| it.phase != Phase::Ended);
            match (kind, launch.stage) {
                (LauncherKind::Kubernetes, stage) => {
                    let has_stayed =
                        stage == Stage::Stopped && launch.age(self.now) >= REMOVED_WITHIN;
                    changes
                        .forgotten
                        .extend((!is_present || has_stayed).then(|| id.clone()));
                }
                (_, Stage::Stopped) if !is_present => {
                    ended.push((launch.since + STOPPED_REMEMBERED, id))
                }
                (_, Stage::Failed) if !is_present => {
                    ended.push((launch.since + FAILED_REMEMBERED, id))
                }
                _ => {}
            }
        }
        ended.sort();
        let expired = ended.partition_point(|(until, _)| *until <= self.now);
        ended.truncate(expired.max(ended.len().saturating_sub(ENDED_PER_POOL)));
        changes
            .forgotten
            .extend(ended.into_iter().map(|(_, id)| id.clone()));
        ledger
            .engines
            .retain(|id, _| !changes.forgotten.contains(id));
    }

    fn next_stage(
        &self,
        launch: &Launch,
        found: Option<&Launched>,
        config: Option<&PoolConfig>,
        last_failure: Option<SystemTime>,
        sighting: &Sighting,
        is_drained: bool,
    ) -> Option<(Stage, Option<String>)> {
        let failed = |reason: &str| Some((Stage::Failed, Some(reason.to_owned())));
        // Kubernetes restarts and replaces its own Pods.
        let is_supervised = launch.launcher == LauncherKind::Kubernetes;
        let (stage, age) = (launch.stage, launch.age(self.now));
        let found = match (stage, found) {
            (Stage::Stopped | Stage::Failed, _) => return None,
            (Stage::Draining, found) if is_drained || found.is_some_and(|it| !it.is_alive()) => {
                return Some((Stage::Stopped, launch.reason.clone()));
            }
            (Stage::Draining, _) => return None,
            (_, Some(found)) if found.is_alive() => found,
            (_, Some(found)) => return Some((Stage::Failed, found.reason.clone())),
            (Stage::Unknown, None) if sighting.at >= launch.since + sighting.settles_in => {
                return failed(launch.reason.as_deref().unwrap_or("it was never submitted"));
            }
            (Stage::Unknown, None) => return None,
            (_, None) if sighting.at <= launch.since || is_supervised => return None,
            (_, None) => return failed("it has disappeared"),
        };
        let start_timeout = config.map_or(Duration::MAX, |it| it.start_timeout);
        let has_just_failed = last_failure.is_some_and(|at| self.now < at + UNHEALTHY_FOR);
        let next = match (stage, self.states.get(&found.id)) {
            _ if found.phase == Phase::Pending => Stage::Pending,
            (_, Some(State::Active | State::Paused)) => Stage::Active,
            (Stage::Active, Some(State::Pending | State::Draining) | None) if !is_supervised => {
                Stage::Active
            }
            // One at a time, since the fault may lie between the router and all of them.
            (Stage::Unhealthy, _) if age >= UNHEALTHY_FOR && !is_supervised && !has_just_failed => {
                return failed("it stopped passing its probes");
            }
            (Stage::Active | Stage::Unhealthy, _) => Stage::Unhealthy,
            (Stage::Starting, _) if age >= start_timeout && !is_supervised => {
                return failed(&format!(
                    "it did not pass a probe within {}",
                    humantime::format_duration(start_timeout)
                ));
            }
            _ => Stage::Starting,
        };
        Some((next, found.reason.clone()))
    }

    fn note_startup(&self, record: &mut PoolRecord, launch: &Launch) {
        if let Some(took) = launch
            .launched_at
            .and_then(|at| self.now.duration_since(at).ok())
        {
            record.startup = Some(record.startup.map_or(took, |usual| (usual * 2 + took) / 3));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hung_engines_are_replaced_one_at_a_time_a_minute_after_the_pools_last_failure() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let id: InstanceId = "p-hung".parse().unwrap();
        let launch = Launch {
            pool: "p".into(),
            launcher: LauncherKind::Process,
            serves: None,
            launched_at: Some(at(0)),
            stage: Stage::Unhealthy,
            since: at(10),
            reason: None,
        };
        let mut ledger = Ledger::new();
        let record = ledger.pools.entry("p".into()).or_default();
        record.note_failure(&"p-other".parse().unwrap(), &launch, at(40));
        let next: InstanceId = "p-next".parse().unwrap();
        ledger
            .engines
            .extend([(id.clone(), launch.clone()), (next.clone(), launch)]);

        for (now, expected) in [(80, Stage::Unhealthy), (100, Stage::Failed)] {
            let sighting = Sighting {
                at: at(now),
                engines: [&id, &next]
                    .map(|id| (id.clone(), Launched::new(id.clone(), Phase::Running, None)))
                    .into(),
                replicas: None,
                settles_in: Duration::ZERO,
            };
            let round = Round {
                now: at(now),
                states: [(id.clone(), State::Unhealthy)].into(),
                registered: [id.clone()].into(),
            };
            let pool = (LauncherKind::Process, "p");
            round.follow(&mut ledger, pool, None, &sighting, &mut Changes::default());
            assert_eq!(ledger.engines[&id].stage, expected);
            assert_eq!(ledger.engines[&next].stage, Stage::Unhealthy);
        }
    }
}
