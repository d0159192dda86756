//! Decides one round: the next ledger, and what to launch and stop once that is saved. It does no I/O.

use std::{collections::BTreeSet, time::SystemTime};

use twox_hash::XxHash3_64;

use super::{
    config::{LauncherKind, PoolConfig},
    launcher::{Launchers, Phase},
    ledger::{Ledger, Stage},
    lifecycle::{Changes, Round},
    resize::Resize,
    store::Turn,
};
use crate::{discovery::Overrides, fleet::InstanceId, schedule::Scheduler};

/// What a saved ledger calls for.
#[derive(Default)]
pub struct Actions<'a> {
    pub launches: Vec<(&'a PoolConfig, usize)>,
    pub scales: Vec<(&'a PoolConfig, usize, Vec<InstanceId>)>,
    pub stops: Vec<(LauncherKind, InstanceId)>,
}

pub struct Draft<'a, 'l> {
    pub ledger: Ledger,
    pub actions: Actions<'a>,
    pub pools: &'a [PoolConfig],
    /// Only for what they last saw.
    pub launchers: &'l Launchers,
}

impl Draft<'_, '_> {
    /// A change of a pool, or a new router, gives a crash loop another chance.
    pub fn note_settings(&mut self, overrides: &Overrides, has_acted: bool) {
        let (draft, pools) = (&mut self.ledger, self.pools);
        for pool in pools {
            let settings = XxHash3_64::oneshot(
                format!("{pool:?}{:?}", overrides.pools.get(&pool.name)).as_bytes(),
            );
            let record = draft.pools.entry(pool.name.clone()).or_default();
            if std::mem::replace(&mut record.settings, settings) != settings || !has_acted {
                record.failures = None;
            }
        }
    }

    pub fn follow_engines(&mut self, round: &Round, turn: &Turn) -> Changes {
        let (draft, pools, actions) = (&mut self.ledger, self.pools, &mut self.actions);
        let configured = pools.iter().map(|pool| (pool.launcher, pool.name.clone()));
        let recorded = draft
            .engines
            .values()
            .map(|it| (it.launcher, it.pool.clone()));
        let mut changes = Changes::default();
        for (kind, name) in BTreeSet::from_iter(configured.chain(recorded)) {
            let config = pools
                .iter()
                .find(|pool| pool.name == name && pool.launcher == kind);
            // In a rolling upgrade, another replica may have a pool that this one has yet to get.
            let is_others =
                config.is_none() && turn.others.iter().any(|it| it.pools.contains(&name));
            let Some(sighting) = self
                .launchers
                .sighting(kind, &name)
                .ok()
                .filter(|_| !is_others)
            else {
                continue;
            };
            round.follow(draft, (kind, &name), config, &sighting, &mut changes);
            for found in sighting
                .engines
                .values()
                .filter(|it| it.phase != Phase::Ended)
            {
                match draft.engines.get_mut(&found.id) {
                    Some(launch) if launch.stage.has_ended() => {
                        actions.stops.push((kind, found.id.clone()))
                    }
                    Some(launch) if config.is_none_or(|pool| !launch.fits(pool)) => {
                        launch.enter(
                            Stage::Draining,
                            Some("its pool has been removed, or has another role or model".into()),
                            round.now,
                        );
                    }
                    _ => {}
                }
            }
        }
        let in_use = BTreeSet::from_iter(draft.engines.values().map(|it| it.pool.clone()));
        draft
            .pools
            .retain(|name, _| in_use.contains(name) || pools.iter().any(|it| it.name == *name));
        changes
    }

    pub fn resize(&mut self, scheduler: &Scheduler, now: SystemTime) {
        let (draft, pools, actions) = (&mut self.ledger, self.pools, &mut self.actions);
        let sighted = pools.iter().filter_map(|pool| {
            Some((
                pool,
                self.launchers.sighting(pool.launcher, &pool.name).ok()?,
            ))
        });
        let sighted = Vec::from_iter(sighted);
        let resizes = Vec::from_iter(sighted.iter().map(|(pool, sighting)| Resize {
            pool,
            sighting,
            now,
        }));
        let states = Vec::from_iter(resizes.iter().map(|resize| resize.state(draft)));
        let plans = scheduler.plan_pools(&states);
        for (((pool, _), resize), (state, plan)) in
            sighted.iter().zip(resizes).zip(states.iter().zip(plans))
        {
            if resize.is_rolling_out(draft) {
                continue;
            }
            let missing = resize.apply(draft, state, &plan);
            if pool.launcher == LauncherKind::Kubernetes {
                actions.scales.extend(
                    resize
                        .scale(draft, &plan)
                        .map(|(replicas, drained)| (*pool, replicas, drained)),
                );
            } else if draft.pools[&pool.name].may_launch(now)
                // While a submission is unknown, another would probably be too.
                && draft.of_pool(&pool.name).all(|(_, launch)| launch.stage != Stage::Unknown)
            {
                actions.launches.push((pool, missing));
            }
        }
    }
}
