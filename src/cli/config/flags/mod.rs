//! The flags of `baton serve` and their variables. Most are short for one key of the file.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use clap::{
    Arg, ArgAction, ArgMatches, Command, ValueHint, builder::PossibleValue, parser::ValueSource,
};
use toml::{Table, Value};

use super::{
    Config,
    layers::{Layers, Override},
    text::read_text,
};
use crate::fleet::{InstanceSpec, Role};

mod table;

use table::{Flag, HEADINGS, Kind, flags};

const SET_VARIABLE: &str = "BATON_SET";

/// What the command line and the environment said. Each load reads the file afresh.
#[derive(Clone, Default)]
pub struct ConfigArgs {
    file: Option<PathBuf>,
    /// Weakest first.
    overrides: Vec<Override>,
    instances: Vec<InstanceSpec>,
}

pub struct Loaded {
    pub config: Config,
    /// The keys that were written anywhere, for comparing two loads.
    pub keys: Table,
    pub file_text: String,
}

impl ConfigArgs {
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    pub fn load(&self) -> anyhow::Result<Config> {
        Ok(self.load_over(self.read_file()?)?.config)
    }

    pub fn read_file(&self) -> anyhow::Result<String> {
        self.file().map_or(Ok(String::new()), read_text)
    }

    pub fn load_over(&self, file_text: String) -> anyhow::Result<Loaded> {
        let name = self.file().unwrap_or(Path::new("configuration"));
        let name = name.to_string_lossy();
        let mut layers = Layers::from_file(&name, &file_text)?;
        for layer in &self.overrides {
            layers.lay_over(layer)?;
        }
        let mut config = layers.config()?;
        let is_replaced = |spec: &InstanceSpec| self.instances.iter().any(|by| by.id == spec.id);
        config.instances.retain(|spec| !is_replaced(spec));
        config.instances.extend(self.instances.iter().cloned());
        Ok(Loaded {
            config,
            keys: layers.merged,
            file_text,
        })
    }

    fn from_matches(matches: &ArgMatches) -> anyhow::Result<Self> {
        let mut args = Self::default();
        // clap would drop this variable when `--set` is given, but the two add up.
        if let Ok(text) = env::var(SET_VARIABLE) {
            args.add_settings(SET_VARIABLE, &text)?;
        }
        for source in [ValueSource::EnvVariable, ValueSource::CommandLine] {
            for flag in flags() {
                let values = matches.get_many::<String>(flag.name).into_iter().flatten();
                let values = Vec::from_iter(values.map(|value| value.trim()));
                let origin = match source {
                    _ if matches.value_source(flag.name) != Some(source) => continue,
                    ValueSource::CommandLine => format!("--{}", flag.name),
                    // Templates leave variables empty where they mean unset.
                    _ if values == [""] || flag.variable == SET_VARIABLE => continue,
                    _ => flag.variable.to_owned(),
                };
                if values.contains(&"") {
                    bail!("{origin} is empty");
                }
                args.add(flag, &origin, &values)?;
            }
        }
        Ok(args)
    }

    fn add(&mut self, flag: &Flag, origin: &str, values: &[&str]) -> anyhow::Result<()> {
        let last = values.last().copied().unwrap_or_default();
        let (key, value) = match flag.kind {
            Kind::Text(key) | Kind::Choice(key, _) | Kind::Path(key) => (key, last.into()),
            Kind::Secrets(key) => {
                let secrets = values.iter().flat_map(|value| value.split_whitespace());
                (key, Vec::from_iter(secrets).into())
            }
            Kind::Switch(key) => (key, switch(last)),
            Kind::ConfigFile => {
                self.file = Some(last.into());
                return Ok(());
            }
            Kind::Instances(role) => {
                let instances = instances(role, &values.join(" ")).context(origin.to_owned())?;
                self.instances.extend(instances);
                return Ok(());
            }
            Kind::AnyKey => {
                return (values.iter()).try_for_each(|text| self.add_settings(origin, text));
            }
        };
        self.overrides.push(Override {
            origin: origin.to_owned(),
            key: key.to_owned(),
            value,
        });
        Ok(())
    }

    fn add_settings(&mut self, origin: &str, text: &str) -> anyhow::Result<()> {
        for setting in split_settings(text) {
            let parts = setting.trim().split_once('=');
            let Some((key, value)) = parts.filter(|(key, _)| !key.is_empty()) else {
                bail!("{origin}: expected KEY=VALUE, such as timeouts.connect=1s");
            };
            let value = value.trim();
            self.overrides.push(Override {
                origin: origin.to_owned(),
                key: key.trim().to_owned(),
                value: value.parse().unwrap_or_else(|_| value.into()),
            });
        }
        Ok(())
    }
}

/// Anything else stays text, to be refused with the other bad values.
fn switch(text: &str) -> Value {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => true.into(),
        "false" | "no" | "off" | "0" => false.into(),
        _ => text.into(),
    }
}

/// Reads URLs apart by whitespace or commas, each followed by its own `,name=value` options.
fn instances(role: Role, list: &str) -> anyhow::Result<Vec<InstanceSpec>> {
    let mut urls: Vec<String> = Vec::new();
    let words = list.split(|letter: char| letter == ',' || letter.is_whitespace());
    for word in words.filter(|word| !word.is_empty()) {
        match urls.last_mut() {
            Some(url) if word.contains('=') && !word.contains(':') => url.extend([",", word]),
            _ => urls.push(word.to_owned()),
        }
    }
    let spec = |(index, url): (usize, &String)| {
        let id = format!("{role}-{index}").parse()?;
        Ok(InstanceSpec::new(id, role, vec![url.parse()?]))
    };
    urls.iter().enumerate().map(spec).collect()
}

/// Splits before each `key=` that follows whitespace outside quotes and brackets.
fn split_settings(text: &str) -> Vec<&str> {
    let begins_setting = |rest: &str| {
        let in_key = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        let after_key = rest.trim_start_matches(in_key);
        after_key.len() < rest.len() && after_key.starts_with('=')
    };
    let (mut settings, mut start, mut depth, mut quote) = (Vec::new(), 0, 0, None);
    for (at, letter) in text.char_indices() {
        match (letter, quote) {
            (_, Some(open)) => quote = (letter != open).then_some(open),
            ('"' | '\'', None) => quote = Some(letter),
            ('[' | '{', None) => depth += 1,
            (']' | '}', None) => depth -= 1,
            (' ' | '\t' | '\n', None) if depth == 0 && begins_setting(&text[at + 1..]) => {
                settings.push(&text[start..at]);
                start = at;
            }
            _ => {}
        }
    }
    settings.push(&text[start..]);
    settings.retain(|setting| !setting.trim().is_empty());
    settings
}

impl Flag {
    fn arg(&self) -> Arg {
        let arg = Arg::new(self.name)
            .long(self.name)
            .env(self.variable)
            .hide_env_values(true)
            .value_name(self.value_name)
            .help(self.help)
            .action(ArgAction::Append);
        match self.kind {
            Kind::ConfigFile | Kind::Path(_) => arg.value_hint(ValueHint::FilePath),
            Kind::Instances(_) => arg.num_args(1..).value_hint(ValueHint::Url),
            Kind::Choice(_, names) => arg.value_parser(Suggested(names)),
            Kind::Switch(_) => {
                (arg.num_args(..=1).require_equals(true)).default_missing_value("on")
            }
            Kind::Text(_) | Kind::Secrets(_) | Kind::AnyKey => arg,
        }
    }
}

/// Offers names to help and completions, but leaves the judging to the setting's own type,
/// which also knows other spellings.
#[derive(Clone)]
struct Suggested(fn() -> Vec<&'static str>);

impl clap::builder::TypedValueParser for Suggested {
    type Value = String;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<String, clap::Error> {
        clap::builder::StringValueParser::new().parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0().into_iter().map(PossibleValue::new)))
    }
}

impl clap::Args for ConfigArgs {
    fn augment_args(command: Command) -> Command {
        HEADINGS.iter().fold(command, |command, &(heading, flags)| {
            command.args(flags.iter().map(|flag| flag.arg().help_heading(heading)))
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for ConfigArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let invalid = clap::error::ErrorKind::ValueValidation;
        Self::from_matches(matches).map_err(|error| clap::Error::raw(invalid, format!("{error:#}")))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use clap::{Args, FromArgMatches};

    use super::*;
    use crate::schedule::Policy;

    fn load(flags: &[&str], file: &str) -> anyhow::Result<Config> {
        let command = ConfigArgs::augment_args(Command::new("serve").no_binary_name(true));
        let args = ConfigArgs::from_arg_matches(&command.try_get_matches_from(flags)?)?;
        Ok(args.load_over(file.to_owned())?.config)
    }

    #[test]
    fn each_variable_is_named_after_its_flag() {
        for flag in flags() {
            let name = flag.name.to_uppercase().replace('-', "_");
            assert_eq!(flag.variable, format!("BATON_{name}"));
        }
    }

    #[test]
    fn a_flag_beats_the_file_and_leaves_its_other_keys() {
        let file = "policy = 'load-balance'\nallow_pinning = true\n\
                    [timeouts]\nconnect = '9s'\nstall = '7s'\n[auth]\nadmin_token_file = 'gone'";
        let flags = "--policy Round_Robin --allow-pinning=no --set timeouts.connect=1s \
                     --admin-token sesame";
        let config = load(&Vec::from_iter(flags.split_whitespace()), file).unwrap();
        assert_eq!(config.policy, Policy::RoundRobin);
        assert!(!config.allow_pinning);
        assert_eq!(config.timeouts.connect, Duration::from_secs(1));
        assert_eq!(config.timeouts.stall, Duration::from_secs(7));
        assert_eq!(config.auth.admin_token_file, None);
        assert!(!format!("{config:?}").contains("sesame"));
    }

    #[test]
    fn instances_by_flag_are_numbered_by_role_and_join_those_of_the_file() {
        let file = "instances = [{id = 'prefill-0', role = 'prefill', url = 'old:1'}, \
                    {id = 'h', role = 'hybrid', url = 'h:1'}]";
        let flags = ["--prefill", "a:1, ranks=4 b:1,c:1", "--decode", "d:1"];
        let instances = load(&flags, file).unwrap().instances;
        let outline = instances.iter().map(|spec| {
            let endpoint = &spec.endpoints[0];
            (&*spec.id, endpoint.url.host(), endpoint.ranks)
        });
        let expected = [
            ("h", "h", None),
            ("prefill-0", "a", Some(4)),
            ("prefill-1", "b", None),
            ("prefill-2", "c", None),
            ("decode-0", "d", None),
        ];
        assert_eq!(Vec::from_iter(outline), expected);
    }

    #[test]
    fn a_bad_value_is_blamed_on_its_flag() {
        for (flags, expected) in [
            (["--policy", "fast"], "--policy: policy: "),
            (["--decode", "d0"], "--decode: bad URL"),
            (["--api-key", " "], "--api-key is empty"),
            (["--set", "queue.size=1"], "--set: queue.size: unknown key"),
            (["--set", "policy.x=1"], "policy is not a table"),
            (["--set", "policy"], "expected KEY=VALUE"),
        ] {
            let error = load(&flags, "policy = 'round-robin'").unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn settings_in_one_variable_may_hold_spaces() {
        let settings = ["a.b=1 GiB", "c='x y=z'", "d=[{e=1, f=2}]", "g=k in (a, b)"];
        let text = settings.join(" \n");
        let split = split_settings(&text).into_iter().map(str::trim);
        assert_eq!(Vec::from_iter(split), settings);
    }
}
