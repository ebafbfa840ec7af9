//! Finds out, by real connections alone, when a change has reached the kernel.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use marline_testbed::Host;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

/// Tells each caller which of the host's addresses it reached.
pub fn serve(host: &Host, port: u16) {
    let listener = host
        .namespace
        .run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap())
        .unwrap();
    rustix::net::listen(&listener, 4096).unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream
                .local_addr()
                .and_then(|own| stream.write_all(own.ip().to_string().as_bytes()));
        }
    });
}

/// Source ports are taken in turn. One that was used a moment ago could match its old conntrack
/// entry, and so skip the NAT rules.
fn socket(flags: SocketFlags) -> TcpStream {
    static PORT: AtomicU32 = AtomicU32::new(0);
    let socket = socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        flags | SocketFlags::CLOEXEC,
        None,
    )
    .unwrap();
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
    let next = || {
        SocketAddr::from((
            [0; 4],
            (1024 + PORT.fetch_add(1, Ordering::Relaxed) % 64_000) as u16,
        ))
    };
    assert!((0..100).any(|_| rustix::net::bind(&socket, &next()).is_ok()));
    socket.into()
}

/// When the first connection that reached one of `backends` was opened, from the calling thread's
/// namespace. Probes overlap, so a dropped one delays nothing. They are 0.2 ms or 2% of the wait
/// apart.
pub fn first_packet(target: SocketAddr, backends: &[IpAddr], timeout: Duration) -> Option<Instant> {
    let (started, mut open) = (Instant::now(), Vec::<(Instant, TcpStream)>::new());
    let mut due = started;
    while started.elapsed() < timeout {
        if Instant::now() >= due {
            open.push((Instant::now(), socket(SocketFlags::NONBLOCK)));
            let _ = rustix::net::connect(&open.last().unwrap().1, &target);
            due = Instant::now()
                + (started.elapsed() / 50)
                    .clamp(Duration::from_micros(200), Duration::from_millis(250));
        }
        let mut waiting: Vec<_> = open
            .iter()
            .map(|(_, stream)| PollFd::new(stream, PollFlags::IN))
            .collect();
        let _ = poll(
            &mut waiting,
            Some(
                &due.saturating_duration_since(Instant::now())
                    .try_into()
                    .unwrap(),
            ),
        );
        let mut reached = None;
        open.retain_mut(|(opened, stream)| {
            let mut text = [0; 64];
            let read = stream.read(&mut text);
            if read.as_ref().is_ok_and(|length| {
                backends
                    .iter()
                    .any(|backend| backend.to_string().as_bytes() == &text[..*length])
            }) {
                reached.get_or_insert(*opened);
            }
            read.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
                && opened.elapsed() < Duration::from_millis(500)
        });
        if reached.is_some() {
            return reached;
        }
    }
    None
}

pub fn connect_microseconds(target: SocketAddr) -> f64 {
    let (mut stream, started) = (socket(SocketFlags::empty()), Instant::now());
    rustix::net::connect(&stream, &target).unwrap();
    let time = started.elapsed();
    assert!(stream.read(&mut [0; 64]).unwrap() > 0);
    time.as_secs_f64() * 1e6
}
