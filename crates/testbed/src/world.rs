//! One test's private network and scratch folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use marline_lab::{Host, Lan, Network, OUTSIDE, PRIVATE, PUBLIC, Privilege, isolate};
use marline_netlink::namespace::NetNamespace;

use crate::{Daemon, Run};

pub struct World {
    pub marline: PathBuf,
    /// Has both bridges, and is every host's default gateway.
    pub switch: Host,
    folder: tempfile::TempDir,
    network: Mutex<Network>,
}

impl World {
    /// Call it first, while the process has one thread.
    pub fn enter(marline: &Path, privilege: Privilege) -> World {
        isolate(privilege).unwrap();
        let switch = Host {
            name: "switch".to_owned(),
            namespace: Arc::new(NetNamespace::current().unwrap()),
        };
        let world = World {
            marline: marline.to_owned(),
            switch,
            folder: tempfile::tempdir().unwrap(),
            network: Mutex::new(Network::build().unwrap()),
        };
        std::fs::create_dir(world.path("logs")).unwrap();
        std::fs::create_dir(world.path("bin")).unwrap();
        std::os::unix::fs::symlink(marline, world.path("bin/marline")).unwrap();
        world
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// The sum of a node's metrics whose lines start with `name`.
    pub fn metric(&self, node: &Host, name: &str) -> f64 {
        let text = self.shell(node, "curl -sS 127.0.0.1:10249/metrics").ok();
        let lines = text.lines().filter(|line| line.starts_with(name));
        lines
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    /// Builds a file of `programs/` into the scratch folder.
    pub fn compile(&self, program: &str, output: &str, flags: &str) {
        let output = self.write(output, "");
        Command::new("rustc")
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/programs"))
            .args([&format!("{program}.rs"), "-o", &output])
            .args("--edition 2024 -O -C panic=abort -C strip=symbols".split(' '))
            .args(flags.split(' '))
            .ok();
    }

    pub fn host_on(&self, name: &str, last: u8, lans: &[&Lan]) -> Host {
        self.network
            .lock()
            .unwrap()
            .add_host(name, last, lans)
            .unwrap()
    }

    pub fn host(&self, name: &str, last: u8) -> Host {
        self.host_on(name, last, &[&PRIVATE, &PUBLIC])
    }

    pub fn outside(&self) -> Host {
        Host::open("outside").unwrap_or_else(|_| self.host_on("outside", OUTSIDE, &[&PUBLIC]))
    }

    /// A line of shell on `host`, with `marline` on its path and nothing of the caller's settings.
    pub fn shell(&self, host: &Host, line: &str) -> Command {
        let mut command = host.command("bash");
        command
            .args(["-o", "pipefail", "-ec", line])
            .env_clear()
            .current_dir(self.folder.path());
        command.env(
            "PATH",
            format!(
                "{}:{}",
                self.path("bin").display(),
                std::env::var("PATH").unwrap()
            ),
        );
        command
            .env("HOME", self.folder.path())
            .env("MARLINE_STATE_DIR", self.path(&host.name));
        command
    }

    pub fn start(&self, name: &str, command: Command) -> Daemon {
        Daemon::start(command, self.path("logs").join(name))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        for log in std::fs::read_dir(self.path("logs"))
            .into_iter()
            .flatten()
            .flatten()
            .filter(|_| std::thread::panicking())
        {
            let text = String::from_utf8_lossy(&std::fs::read(log.path()).unwrap_or_default())
                .into_owned();
            eprintln!("--- the end of the log of {}", log.file_name().display());
            for line in text.lines().skip(text.lines().count().saturating_sub(12)) {
                eprintln!("{line:.300}");
            }
        }
    }
}
