//! One run of the plugin: read the input, run the command, and print the result or the error.

use std::io::Write;
use std::process::ExitCode;

use serde_json::{Value, json};

use super::commands;
use super::config::Config;
use super::error::{CniError, ErrorCode};
use super::spec::{Command, Version};

/// Takes the value of `CNI_COMMAND`.
pub fn main(command_name: &str) -> ExitCode {
    let config = Config::read(Command::parse(command_name));
    let version = match &config {
        Ok(config) => config.cni_version.clone(),
        Err(_) => Version::NEWEST.as_str().to_owned(),
    };
    let (mut answer, status) = match config.and_then(|config| execute(command_name, &config)) {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(result)) => (result, ExitCode::SUCCESS),
        Err(error) => {
            let answer = json!({"code": error.code as u32, "msg": error.message});
            (answer, ExitCode::FAILURE)
        }
    };
    answer["cniVersion"] = version.into();
    if writeln!(std::io::stdout(), "{answer}").is_ok() {
        status
    } else {
        ExitCode::FAILURE
    }
}

/// Only ADD and VERSION have a result.
fn execute(name: &str, config: &Config) -> Result<Option<Value>, CniError> {
    let Some(command) = Command::parse(name) else {
        let message = format!("CNI_COMMAND {name:?} is not one that the specification has");
        return Err(CniError::new(ErrorCode::InvalidEnvironment, message));
    };
    let version = Version::parse(&config.cni_version).filter(|version| *version >= command.since());
    match (command, version) {
        (Command::Version, _) => Ok(Some(
            json!({"supportedVersions": Version::ALL.map(Version::as_str)}),
        )),
        (_, None) => {
            let message = format!(
                "{name} needs a cniVersion from {} to {}, not {:?}",
                command.since().as_str(),
                Version::NEWEST.as_str(),
                config.cni_version
            );
            Err(CniError::new(ErrorCode::IncompatibleVersion, message))
        }
        (Command::Add, Some(version)) if config.is_loopback() => {
            commands::add_loopback(config, version).map(Some)
        }
        _ if config.is_loopback() => Ok(None),
        (Command::Add, Some(version)) => commands::add(config, version).map(Some),
        (Command::Del, _) => commands::del(config).map(|()| None),
        (Command::Check, _) => commands::check(config).map(|()| None),
        (Command::Gc, _) => commands::gc(config).map(|()| None),
        (Command::Status, _) => commands::status(config).map(|()| None),
    }
}
