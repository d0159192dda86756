//! Applies a plan to a pool's part of the ledger: which engines drain, and how many are to be launched.

use std::time::{Duration, SystemTime};

use super::{
    config::{PoolConfig, WorkloadKind},
    launcher::{Phase, Sighting},
    ledger::{Decision, Ledger, Stage},
};
use crate::{
    discovery::{DRAIN_LEAD, NEAR_ITS_LIMIT},
    fleet::InstanceId,
    schedule::{PoolPlan, PoolState},
};

const DECISIONS_KEPT: usize = 20;
/// Before a job's time limit: its successor is launched this long and two start-ups ahead.
const SUCCESSION_LEAD: Duration = Duration::from_secs(120);

pub struct Resize<'a> {
    pub pool: &'a PoolConfig,
    pub sighting: &'a Sighting,
    pub now: SystemTime,
}

impl Resize<'_> {
    fn time_left(&self, id: &InstanceId) -> Option<Duration> {
        let found = self.sighting.engines.get(id)?;
        Some(
            found
                .killed_at?
                .duration_since(self.now)
                .unwrap_or_default(),
        )
    }

    fn is_expiring(&self, ledger: &Ledger, id: &InstanceId) -> bool {
        let startup = ledger.pools.get(&self.pool.name).and_then(|it| it.startup);
        let lead = SUCCESSION_LEAD + 2 * startup.unwrap_or_default();
        // A job that is short beside its start-up should still serve for most of its time.
        let has_served = |left: Duration| {
            ledger.engines[id].age(self.now) >= 2 * left.saturating_sub(DRAIN_LEAD)
        };
        ledger.engines[id].stage == Stage::Active
            && self
                .time_left(id)
                .is_some_and(|left| left <= lead && has_served(left))
    }

    pub fn state(&self, ledger: &Ledger) -> PoolState {
        let (mut members, mut leaving) = (Vec::new(), Vec::new());
        for (id, launch) in ledger.of_pool(&self.pool.name) {
            match launch.stage.stays() && launch.fits(self.pool) && !self.is_expiring(ledger, id) {
                true => members.push(id.clone()),
                false => leaving.push(id.clone()),
            }
        }
        // By ordinal, for a StatefulSet.
        members.sort_by_key(|id| id.len());
        let to_come = self
            .sighting
            .replicas
            .unwrap_or(0)
            .saturating_sub(self.sighting.engines.len());
        members.extend(
            (0..to_come).filter_map(|number| format!("{}/{number}", self.pool.name).parse().ok()),
        );
        let kind = self.pool.workload.as_ref().map(|workload| workload.kind);
        PoolState {
            model: self.pool.model.clone(),
            role: self.pool.role,
            min: self.pool.min,
            max: self.pool.max,
            idle_after: self.pool.idle_after,
            members,
            leaving,
            shrinks_from_the_end: kind.is_some_and(|kind| kind != WorkloadKind::Deployment),
        }
    }

    /// Returns how many engines to launch.
    pub fn apply(&self, ledger: &mut Ledger, state: &PoolState, plan: &PoolPlan) -> usize {
        self.note_decision(ledger, plan);
        let name = &self.pool.name;
        let is_active = |id: &&InstanceId| {
            ledger
                .engines
                .get(*id)
                .is_some_and(|it| it.stage == Stage::Active)
        };
        let has_successors = state.members.iter().filter(is_active).count() >= plan.wanted;
        let (expiring, draining): (Vec<_>, Vec<_>) = (state.leaving.iter())
            .filter(|id| !ledger.engines[*id].stage.has_ended())
            .partition(|id| ledger.engines[*id].stage != Stage::Draining);

        let is_due = |id: &&&InstanceId| {
            has_successors || self.time_left(id).is_some_and(|left| left <= DRAIN_LEAD)
        };
        let drains = plan.surplus.iter().map(|id| (id, &*plan.reason));
        for (id, reason) in drains.chain(
            expiring
                .iter()
                .filter(is_due)
                .map(|&id| (id, NEAR_ITS_LIMIT)),
        ) {
            if let Some(launch) = ledger.engines.get_mut(id) {
                launch.enter(Stage::Draining, Some(reason.to_owned()), self.now);
            }
        }
        // An engine that is still draining is quicker to take back than a new one is to start.
        let mut missing = (plan.wanted + plan.surplus.len()).saturating_sub(state.members.len());
        for id in draining {
            if let Some(launch) = ledger.engines.get_mut(id)
                && missing > 0
                && launch.fits(self.pool)
                && launch.reason.as_deref() != Some(NEAR_ITS_LIMIT)
            {
                launch.enter(Stage::Starting, None, self.now);
                (launch.launched_at, missing) = (None, missing - 1);
            }
        }
        // What has yet to end counts towards `max`, apart from a job that is being succeeded.
        let is_present = |id: &InstanceId| {
            (self.sighting.engines.get(id)).is_some_and(|it| it.phase != Phase::Ended)
        };
        let present = ledger.of_pool(name).filter(|(id, launch)| {
            (launch.stage.stays() || is_present(id)) && !expiring.contains(id)
        });
        missing.min(self.pool.max.saturating_sub(present.count()))
    }

    /// The scale that a workload should be set to, with the Pods that are to go.
    pub fn scale(&self, ledger: &Ledger, plan: &PoolPlan) -> Option<(usize, Vec<InstanceId>)> {
        let in_stage = |stage| {
            ledger
                .of_pool(&self.pool.name)
                .filter(move |(_, it)| it.stage == stage)
        };
        let replicas = plan.wanted + in_stage(Stage::Draining).count();
        let drained = Vec::from_iter(in_stage(Stage::Stopped).map(|(id, _)| id.clone()));
        // Growing at once would keep the drained Pods, or remove none of them.
        let replicas = match drained.is_empty() {
            true => replicas,
            false => replicas.min(self.sighting.engines.len() - drained.len()),
        };
        (self.sighting.replicas? != replicas).then_some((replicas, drained))
    }

    /// During a rollout a workload has more Pods than replicas, and its controller picks which go.
    pub fn is_rolling_out(&self, ledger: &Ledger) -> bool {
        let unfinished = ledger
            .of_pool(&self.pool.name)
            .filter(|(_, it)| !it.stage.has_ended());
        let count = unfinished.count();
        self.sighting
            .replicas
            .is_some_and(|replicas| count > replicas)
    }

    fn note_decision(&self, ledger: &mut Ledger, plan: &PoolPlan) {
        let record = ledger.pools.entry(self.pool.name.clone()).or_default();
        if record.wanted != plan.wanted {
            let (from, to, reason) = (record.wanted, plan.wanted, plan.reason.clone());
            record.decisions.truncate(DECISIONS_KEPT - 1);
            record.decisions.push_front(Decision {
                at: self.now,
                from,
                to,
                reason,
            });
        }
        (record.wanted, record.reason) = (plan.wanted, plan.reason.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scale::{launcher::Launched, ledger::Launch};

    const HOUR: u64 = 3600;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    /// A pool of one, whose job `p-old` started at 0 and is killed after an hour. Returns how many
    /// jobs are launched at `now`, and the stage that the old job is left in.
    fn resize_at(now: u64, successor: Option<Stage>) -> (usize, Stage) {
        let pool = "name = 'p'\nrole = 'hybrid'\nmodel = 'm'\nmax = 1\nlauncher = 'slurm'";
        let pool: PoolConfig = toml::from_str(pool).unwrap();
        let (mut ledger, mut engines) = (Ledger::new(), Vec::new());
        let jobs = [
            ("p-old", Some(Stage::Active), HOUR),
            ("p-new", successor, 2 * HOUR),
        ];
        for (id, stage, limit) in jobs {
            let Some(stage) = stage else { continue };
            let launch = Launch {
                pool: pool.name.clone(),
                launcher: pool.launcher,
                serves: None,
                launched_at: None,
                stage,
                since: at(0),
                reason: None,
            };
            ledger.engines.insert(id.parse().unwrap(), launch);
            engines.push(Launched {
                killed_at: Some(at(limit)),
                ..Launched::new(id.parse().unwrap(), Phase::Running, None)
            });
        }
        let sighting = Sighting {
            at: at(now),
            engines: engines.into_iter().map(|it| (it.id.clone(), it)).collect(),
            replicas: None,
            settles_in: Duration::ZERO,
        };
        let resize = Resize {
            pool: &pool,
            sighting: &sighting,
            now: at(now),
        };
        let plan = PoolPlan {
            wanted: 1,
            ..PoolPlan::default()
        };
        let state = resize.state(&ledger);
        let launches = resize.apply(&mut ledger, &state, &plan);
        (launches, ledger.engines["p-old"].stage)
    }

    #[test]
    fn a_job_near_its_limit_serves_until_its_successor_does_or_time_is_up() {
        assert_eq!(resize_at(HOUR - 600, None), (0, Stage::Active));
        assert_eq!(resize_at(HOUR - 100, None), (1, Stage::Active));
        assert_eq!(
            resize_at(HOUR - 90, Some(Stage::Starting)),
            (0, Stage::Active)
        );
        assert_eq!(
            resize_at(HOUR - 80, Some(Stage::Active)),
            (0, Stage::Draining)
        );
        assert_eq!(
            resize_at(HOUR - 20, Some(Stage::Pending)),
            (0, Stage::Draining)
        );
    }
}
