//! The rules of a configuration that its field types cannot express.

use std::collections::HashSet;

use bytesize::ByteSize;

use super::{aliases, layers::Problem, schema::Config, tenants};
use crate::{scale::LauncherKind, telemetry::TelemetryError};

impl Config {
    pub(super) fn validate(&self) -> Result<(), Problem> {
        let settings = self.settings().validate();
        settings.map_err(|error| Problem::new(error.key(), &error))?;
        let telemetry = self.telemetry.validate();
        telemetry.map_err(|error| match error {
            TelemetryError::BadValue { name, expected } => {
                Problem::new(name, format!("expected {expected}"))
            }
            other => Problem::new("telemetry", other),
        })?;
        if self.telemetry.is_trace_file(self.state_file.as_deref()) {
            let problem = "expected another file than the state file";
            return Err(Problem::new("telemetry.trace_file", problem));
        }
        self.validate_instances()?;
        self.validate_pools()?;
        aliases::validate(&self.aliases, |name| self.names_model(name))?;
        self.validate_amounts()?;
        self.auth.validate()?;
        tenants::validate(&self.tenants, &self.auth)?;
        self.tls.validate()?;
        if self.listen == self.admin_listen && self.listen.port() != 0 {
            let problem = "expected another port than the inference listener's";
            return Err(Problem::new("admin_listen", problem));
        }
        if self.kubernetes.is_some() && !cfg!(feature = "kubernetes") {
            return Err(Problem::needs_feature("kubernetes", "kubernetes"));
        }
        if self.share_state.is_some() && !cfg!(feature = "redis") {
            return Err(Problem::needs_feature("share_state", "redis"));
        }
        Ok(())
    }

    fn names_model(&self, name: &str) -> bool {
        let of_instances = self.instances.iter().flat_map(|spec| &spec.models);
        let mut models = of_instances.chain(self.pools.iter().map(|pool| &pool.model));
        models.any(|model| **model == *name)
    }

    fn validate_instances(&self) -> Result<(), Problem> {
        let mut ids = HashSet::new();
        match self.instances.iter().position(|spec| !ids.insert(&spec.id)) {
            Some(index) => Err(Problem::new(
                format!("instances[{index}].id"),
                "an earlier instance has the same id",
            )),
            None => Ok(()),
        }
    }

    fn validate_pools(&self) -> Result<(), Problem> {
        for (index, pool) in self.pools.iter().enumerate() {
            let mut earlier = self.pools[..index].iter();
            let (key, problem) = if let Some(mistake) = pool.mistake() {
                mistake
            } else if earlier
                .clone()
                .any(|it| it.name.eq_ignore_ascii_case(&pool.name))
            {
                ("name", "an earlier pool has the same name".into())
            } else if pool.workload.is_some() && earlier.any(|it| it.workload == pool.workload) {
                (
                    "workload",
                    "an earlier pool scales the same workload".into(),
                )
            } else if pool.launcher == LauncherKind::Kubernetes && self.kubernetes.is_none() {
                (
                    "launcher",
                    "expected a [kubernetes] table too, which finds the pool's Pods".into(),
                )
            } else {
                continue;
            };
            return Err(Problem::new(format!("pools[{index}].{key}"), problem));
        }
        Ok(())
    }

    fn validate_amounts(&self) -> Result<(), Problem> {
        let (limits, health, connections) = (&self.limits, &self.health, &self.connections);
        let zero = [
            ("limits.body", limits.body.0 == 0),
            ("limits.buffered_bodies", limits.buffered_bodies.0 == 0),
            ("limits.event", limits.event.0 == 0),
            ("limits.reply", limits.reply.0 == 0),
            ("limits.nesting", limits.nesting == 0),
            ("limits.sequences", limits.sequences == 0),
            ("retry.attempts", self.retry.attempts == 0),
            ("health.unhealthy_after", health.unhealthy_after == 0),
            ("health.healthy_after", health.healthy_after == 0),
            ("health.eject_after", health.eject_after == 0),
            ("connections.max", connections.max == 0),
        ];
        if let Some((key, _)) = zero.into_iter().find(|&(_, is_zero)| is_zero) {
            return Err(Problem::new(key, "expected more than zero"));
        }
        if !(ByteSize::kib(1)..=ByteSize::mib(16)).contains(&connections.header_size) {
            let problem = "expected a size from 1 KiB to 16 MiB";
            return Err(Problem::new("connections.header_size", problem));
        }
        if !(0.0..=1000.0).contains(&self.retry.budget) {
            let problem = "expected a number from 0 to 1000";
            return Err(Problem::new("retry.budget", problem));
        }
        Ok(())
    }
}
