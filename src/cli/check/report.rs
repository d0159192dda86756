//! What the check found, as tables or as JSON.

use std::fmt::{self, Display};

use serde::Serialize;

use super::{evidence::Handoff, member::Member, trial::Outcome};
use crate::{
    cli::terminal::{inert, table},
    protocol::Protocol,
};

const MODELS_SHOWN: usize = 3;

#[derive(Clone, Debug, Serialize)]
pub struct Problem {
    subject: String,
    problem: String,
    fix: String,
}

impl Problem {
    pub fn new(subject: impl Display, problem: impl Display, fix: impl Display) -> Self {
        Self {
            subject: subject.to_string(),
            problem: problem.to_string(),
            fix: fix.to_string(),
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub ok: bool,
    offline: bool,
    instances: Vec<Member>,
    requests: Vec<Outcome>,
    problems: Vec<Problem>,
}

impl Report {
    pub fn new(instances: Vec<Member>, requests: Vec<Outcome>, mut problems: Vec<Problem>) -> Self {
        problems.extend(
            requests
                .iter()
                .filter_map(|outcome| outcome.problem.clone()),
        );
        Self {
            ok: problems.is_empty(),
            offline: false,
            instances,
            requests,
            problems,
        }
    }

    pub fn offline() -> Self {
        Self {
            ok: true,
            offline: true,
            ..Self::default()
        }
    }

    pub fn of_bad_configuration(error: &anyhow::Error) -> Self {
        let problem = Problem::new("configuration", format!("{error:#}"), "correct it");
        Self {
            problems: vec![problem],
            ..Self::default()
        }
    }

    fn verdict(&self) -> String {
        let count = |wanted| {
            self.requests
                .iter()
                .filter(|outcome| outcome.handoff == Some(wanted))
                .count()
        };
        match (
            self.problems.len(),
            count(Handoff::Confirmed),
            count(Handoff::Unconfirmed),
        ) {
            (1, ..) => "Failed, with 1 problem.".to_owned(),
            (problems @ 2.., ..) => format!("Failed, with {problems} problems."),
            (0, 0, 0) => "Passed: every request was answered.".to_owned(),
            (0, _, 0) => {
                "Passed: every request was answered, and every hand-off confirmed.".to_owned()
            }
            (0, confirmed, unconfirmed) => format!(
                "Passed: every request was answered, but {unconfirmed} of {} hand-offs could not be confirmed.",
                confirmed + unconfirmed
            ),
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.offline {
            return f.write_str("The configuration is valid. No engine was contacted.");
        }
        let heads = ["INSTANCE", "ROLE", "URL", "REACHABLE", "MODEL", "PROTOCOL"];
        write_table(f, heads, self.instances.iter().map(instance_row))?;
        let heads = [
            "REQUEST", "MODEL", "PROTOCOL", "ANSWERED", "HAND-OFF", "TIME",
        ];
        write_table(f, heads, self.requests.iter().map(request_row))?;
        for member in &self.instances {
            for warning in &member.warnings {
                writeln!(f, "warning: {}: {}", member.id, inert(warning))?;
            }
        }
        for Problem {
            subject,
            problem,
            fix,
        } in &self.problems
        {
            writeln!(f, "problem: {subject}: {}\n    fix: {fix}", inert(problem))?;
        }
        f.write_str(&self.verdict())
    }
}

fn instance_row(member: &Member) -> [String; 6] {
    let mut models = Vec::from_iter(
        member
            .models
            .iter()
            .take(MODELS_SHOWN)
            .map(ToString::to_string),
    );
    if member.models.len() > MODELS_SHOWN {
        models.push(format!("{} more", member.models.len() - MODELS_SHOWN));
    }
    [
        member.id.to_string(),
        member.role.to_string(),
        Vec::from_iter(member.urls.iter().map(ToString::to_string)).join(" "),
        yes_or_no(member.reachable),
        models.join(", "),
        protocol_name(member.protocol),
    ]
}

fn request_row(outcome: &Outcome) -> [String; 6] {
    let legs = [&outcome.prefill, &outcome.decode, &outcome.hybrid];
    let handoff = outcome
        .handoff
        .zip(outcome.evidence)
        .map(|(handoff, evidence)| match handoff {
            Handoff::Confirmed => format!("confirmed: {evidence}"),
            Handoff::Unconfirmed => format!("cannot tell: {evidence}"),
            Handoff::Missing => format!("MISSING: {evidence}"),
        });
    [
        Vec::from_iter(legs.into_iter().flatten().map(|id| &**id)).join(" to "),
        outcome.model.to_string(),
        protocol_name(outcome.protocol),
        yes_or_no(outcome.answered),
        handoff.unwrap_or_default(),
        format!("{} ms", outcome.milliseconds),
    ]
}

fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "NO" }.to_owned()
}

fn protocol_name(protocol: Option<Protocol>) -> String {
    protocol
        .map(|protocol| protocol.to_string())
        .unwrap_or_default()
}

fn write_table(
    f: &mut fmt::Formatter<'_>,
    heads: [&str; 6],
    rows: impl ExactSizeIterator<Item = [String; 6]>,
) -> fmt::Result {
    if rows.len() == 0 {
        return Ok(());
    }
    let shown = |cell: String| {
        if cell.is_empty() {
            "-".to_owned()
        } else {
            inert(&cell)
        }
    };
    writeln!(
        f,
        "{}\n",
        table(heads, heads.len(), rows.map(|row| row.map(shown)))
    )
}
