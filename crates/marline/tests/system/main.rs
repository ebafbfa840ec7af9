//! Tests of the real binary against the real kernel. Each runs in a process of its own, in private
//! namespaces that end with it.

#![expect(clippy::unwrap_used, reason = "a failed unwrap is how a test reports")]

use std::path::Path;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Failed, Trial};
use marline_testbed::{Privilege, Run, World};

/// Lists a module's tests, after what they need: programs, and `root` for real root.
macro_rules! tests {
    ($($needs:expr => [$($test:ident),* $(,)?]),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$($(crate::Test { module: module_path!(), name: stringify!($test), needs: $needs, run: $test }),*),*];
    };
}

mod api;
mod api_access;
mod api_differential;
mod cni;
mod convergence;
mod dns;
mod dns_forwarding;
mod explain;
mod fast_path;
mod faults;
mod flows;
mod kubectl;
mod kubernetes;
mod limits;
mod node_address;
mod one_machine;
mod overlay;
mod packaging;
mod policy;
mod pools;
mod proxy;
mod reclaiming;
mod renumbering;
mod run;
mod sctp;
mod services;
mod tenant;
mod tenant_edges;

pub struct Test {
    module: &'static str,
    name: &'static str,
    /// Words with spaces between.
    needs: &'static str,
    run: fn(&World),
}

const CHOSEN: &str = "MARLINE_TEST";
const MARLINE: &str = env!("CARGO_BIN_EXE_marline");

impl Test {
    fn full_name(&self) -> String {
        format!(
            "{}::{}",
            self.module.trim_start_matches("system::"),
            self.name
        )
    }

    fn lacks(&self, need: &str) -> bool {
        match need {
            "root" => !rustix::process::geteuid().is_root(),
            "image" => std::env::var_os("MARLINE_TEST_IMAGE").is_none(),
            _ => !std::env::split_paths(&std::env::var_os("PATH").unwrap())
                .any(|folder| folder.join(need).exists()),
        }
    }

    fn run_apart(&self) -> Result<(), Failed> {
        let limit =
            std::env::var("FAULT_SECONDS").map_or(0, |seconds| seconds.parse().unwrap()) + 420;
        let finished = Command::new("timeout")
            .args(["--signal=KILL", &limit.to_string()])
            .arg(std::env::current_exe().unwrap())
            .env(CHOSEN, self.full_name())
            .finished();
        if finished.code == 0 {
            Ok(())
        } else {
            Err(format!(
                "{}{}exit status {}",
                finished.stdout, finished.stderr, finished.code
            )
            .into())
        }
    }
}

/// With `--serve PORT`, this program is a pod's command: a server like the testbed's.
fn serve(port: &str) -> ExitCode {
    let name = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    let host = marline_testbed::Host {
        name,
        namespace: marline_netlink::namespace::NetNamespace::current()
            .unwrap()
            .into(),
    };
    let _server = marline_testbed::traffic::serve_at(
        &host,
        port.parse()
            .unwrap_or_else(|_| format!("[::]:{port}").parse().unwrap()),
    );
    std::thread::sleep(std::time::Duration::from_secs(3600));
    ExitCode::FAILURE
}

/// The command for `serve`. `at` is a port, or an address and a port.
fn server(at: impl std::fmt::Display) -> String {
    format!(
        "{} --serve {at}",
        std::env::current_exe().unwrap().display()
    )
}

fn main() -> ExitCode {
    if let [_, "--serve", port] = std::env::args()
        .collect::<Vec<_>>()
        .iter()
        .map(String::as_str)
        .collect::<Vec<_>>()[..]
    {
        return serve(port);
    }
    // The slow ones first, so that both cores stay busy to the end.
    let all = [
        kubernetes::TESTS,
        api_access::TESTS,
        proxy::TESTS,
        tenant::TESTS,
        tenant_edges::TESTS,
        api_differential::TESTS,
        faults::TESTS,
        policy::TESTS,
        packaging::TESTS,
        convergence::TESTS,
        one_machine::TESTS,
        run::TESTS,
        kubectl::TESTS,
        api::TESTS,
        limits::TESTS,
        services::TESTS,
        flows::TESTS,
        sctp::TESTS,
        cni::TESTS,
        pools::TESTS,
        reclaiming::TESTS,
        node_address::TESTS,
        renumbering::TESTS,
        overlay::TESTS,
        fast_path::TESTS,
        fast_path::packets::TESTS,
        dns::TESTS,
        dns_forwarding::TESTS,
        explain::addresses::TESTS,
        explain::faults::TESTS,
        explain::firewalls::TESTS,
        explain::map::TESTS,
        explain::paths::TESTS,
    ];
    let all = all.into_iter().flatten();
    if let Ok(name) = std::env::var(CHOSEN) {
        let test = all.clone().find(|test| test.full_name() == name).unwrap();
        (test.run)(&World::enter(
            Path::new(MARLINE),
            if test.needs.contains("root") {
                Privilege::Real
            } else {
                Privilege::UserNamespace
            },
        ));
        return ExitCode::SUCCESS;
    }
    let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    let no_namespaces = Command::new("unshare")
        .args(["--user", "--map-root-user", "--net", "true"])
        .finished()
        .code
        != 0;
    let trial = |test: &'static Test| {
        let mut missing: Vec<_> = test
            .needs
            .split_whitespace()
            .chain(["ip", "nft"])
            .filter(|need| test.lacks(need))
            .collect();
        missing
            .extend((no_namespaces && !test.needs.contains("root")).then_some("user namespaces"));
        let reason = format!("needs {}", missing.join(", "));
        match (missing.is_empty(), in_ci) {
            (true, _) => Trial::test(test.full_name(), || test.run_apart()),
            (false, true) => Trial::test(test.full_name(), || Err(reason.into())),
            (false, false) => Trial::ignorable_test(test.full_name(), || {
                Ok(libtest_mimic::Completion::ignored_with(reason))
            }),
        }
    };
    libtest_mimic::run(&Arguments::from_args(), all.map(trial).collect()).exit_code()
}
