//! This test program as a pod's command.

use std::process::ExitCode;

/// With `--serve PORT`, this program is a pod's command: a server like the testbed's.
pub fn serve(port: &str) -> ExitCode {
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
pub fn server(at: impl std::fmt::Display) -> String {
    format!(
        "{} --serve {at}",
        std::env::current_exe().unwrap().display()
    )
}
