//! Servers that say who they are, and clients that ask.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use marline_lab::Host;

use crate::{Run, World};

/// Under the second after which TCP would try again, so a lost first packet shows.
const SILENCE: Duration = Duration::from_millis(900);

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    /// The server's name, and the client's address as it saw it.
    From(String, IpAddr),
    Refused,
    Silence,
    Failed(ErrorKind),
}

impl Reply {
    /// The server's name, or what happened instead.
    pub fn name(&self) -> String {
        match self {
            Reply::From(name, _) => name.clone(),
            other => format!("{other:?}"),
        }
    }

    fn of(line: io::Result<String>) -> Reply {
        match line {
            Ok(line) => line
                .trim()
                .split_once(' ')
                .and_then(|(name, client)| Some(Reply::From(name.to_owned(), client.parse().ok()?)))
                .unwrap_or(Reply::Failed(ErrorKind::UnexpectedEof)),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Reply::Refused,
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock) => {
                Reply::Silence
            }
            Err(error) => Reply::Failed(error.kind()),
        }
    }
}

/// Stops, and lets go of its namespace, when dropped.
pub struct Server {
    tcp: Arc<TcpListener>,
    udp: Arc<UdpSocket>,
    threads: Vec<JoinHandle<()>>,
}

pub fn serve(host: &Host, port: u16) -> Server {
    serve_at(host, (Ipv6Addr::UNSPECIFIED, port).into())
}

/// Answers with one line over TCP and UDP. A TCP connection then echoes.
pub fn serve_at(host: &Host, address: SocketAddr) -> Server {
    let (tcp, udp) = host
        .namespace
        .run(|| {
            (
                Arc::new(TcpListener::bind(address).unwrap()),
                Arc::new(UdpSocket::bind(address).unwrap()),
            )
        })
        .unwrap();
    rustix::net::listen(&*tcp, 4096).unwrap();
    let name = host.name.clone();
    let line = move |client: SocketAddr| format!("{name} {}\n", client.ip().to_canonical());
    let (listener, socket, greeting) = (tcp.clone(), udp.clone(), line.clone());
    let accept = thread::spawn(move || {
        while let Ok((mut stream, client)) = listener.accept() {
            let _ = stream.write_all(greeting(client).as_bytes());
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    let receive = thread::spawn(move || {
        while let Ok((1.., _, Some(client))) =
            rustix::net::recvfrom(&*socket, &mut [0; 64], rustix::net::RecvFlags::empty())
        {
            let client = client.try_into().unwrap();
            let _ = socket.send_to(line(client).as_bytes(), client);
        }
    });
    Server {
        tcp,
        udp,
        threads: vec![accept, receive],
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.tcp, rustix::net::Shutdown::Both);
        let _ = rustix::net::shutdown(&*self.udp, rustix::net::Shutdown::Both);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// From the calling thread's namespace. Returns the connection after the server's first line.
pub fn connect_here(target: SocketAddr, timeout: Duration) -> (Reply, Option<TcpStream>) {
    let mut open = None;
    let line = TcpStream::connect_timeout(&target, timeout).and_then(|stream| {
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        let mut line = String::new();
        BufReader::new(&*open.insert(stream)).read_line(&mut line)?;
        Ok(line)
    });
    (Reply::of(line), open)
}

#[track_caller]
pub fn connect(from: &Host, target: SocketAddr) -> TcpStream {
    let (reply, stream) = from
        .namespace
        .run(|| connect_here(target, Duration::from_secs(5)))
        .unwrap();
    stream.unwrap_or_else(|| panic!("{target}: {reply:?}"))
}

/// Whether an open connection carries `bytes` there and back.
pub fn echoes(stream: &TcpStream, bytes: usize) -> bool {
    thread::scope(|scope| {
        stream
            .set_write_timeout(Some(Duration::from_secs(5)))
            .unwrap();
        scope.spawn(|| (&*stream).write_all(&vec![7; bytes]));
        io::Read::read_exact(&mut &*stream, &mut vec![0; bytes]).is_ok()
    })
}

pub fn ask(from: &Host, target: SocketAddr) -> Reply {
    from.namespace
        .run(|| connect_here(target, SILENCE).0)
        .unwrap()
}

pub fn udp_socket(from: &Host, target: SocketAddr) -> UdpSocket {
    let any: IpAddr = if target.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = from
        .namespace
        .run(|| UdpSocket::bind((any, 0)).unwrap())
        .unwrap();
    socket.connect(target).unwrap();
    socket.set_read_timeout(Some(SILENCE)).unwrap();
    socket
}

pub fn ask_again(socket: &UdpSocket) -> Reply {
    let mut buffer = [0; 128];
    Reply::of(
        socket
            .send(b"?")
            .and_then(|_| socket.recv(&mut buffer))
            .map(|length| String::from_utf8_lossy(&buffer[..length]).into_owned()),
    )
}

pub fn ask_udp(from: &Host, target: SocketAddr) -> Reply {
    ask_again(&udp_socket(from, target))
}

/// New connections at a steady rate, none tried twice.
pub struct Load {
    way: String,
    stop: Arc<AtomicBool>,
    replies: Arc<Mutex<Vec<Reply>>>,
    thread: JoinHandle<()>,
}

impl Load {
    pub fn start(from: &Host, target: SocketAddr, per_second: u32) -> Load {
        let (stop, replies) = (
            Arc::new(AtomicBool::new(false)),
            Arc::new(Mutex::new(Vec::new())),
        );
        let (namespace, stopped, results) = (from.namespace.clone(), stop.clone(), replies.clone());
        let thread = thread::spawn(move || {
            namespace.enter().unwrap();
            let started = Instant::now();
            thread::scope(|scope| {
                for count in (0..per_second * 1200).take_while(|_| !stopped.load(Ordering::Relaxed))
                {
                    thread::sleep(
                        (Duration::from_secs(1) * count / per_second)
                            .saturating_sub(started.elapsed()),
                    );
                    scope.spawn(|| {
                        let reply = connect_here(target, SILENCE).0;
                        results.lock().unwrap().push(reply);
                    });
                }
            });
        });
        Load {
            way: format!("from {} to {target}", from.name),
            stop,
            replies,
            thread,
        }
    }

    pub fn count(&self) -> usize {
        self.replies.lock().unwrap().len()
    }

    pub fn has_reached(&self, name: &str) -> bool {
        self.replies
            .lock()
            .unwrap()
            .iter()
            .any(|reply| reply.name() == name)
    }

    /// Waits for `more` further connections.
    pub fn go_on(&self, more: usize) {
        let goal = self.count() + more;
        crate::eventually(true, || self.count() >= goal);
    }

    /// Returns how many connections there were, and those that failed.
    pub fn finish(self) -> (usize, Vec<Reply>) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.join().unwrap();
        let replies = self.replies.lock().unwrap();
        (
            replies.len(),
            replies
                .iter()
                .filter(|reply| !matches!(reply, Reply::From(..)))
                .cloned()
                .collect(),
        )
    }

    #[track_caller]
    pub fn assert_none_lost(self) {
        let (way, (count, lost)) = (self.way.clone(), self.finish());
        assert!(
            count > 0 && lost.is_empty(),
            "of {count} connections {way}, {} were lost: {lost:?}",
            lost.len()
        );
    }
}

pub fn answerers(from: &Host, target: SocketAddr, times: usize) -> BTreeSet<String> {
    (0..times).map(|_| ask(from, target).name()).collect()
}

/// Counts the packets that arrive at `host` and match `rule`.
pub fn count(world: &World, host: &Host, hook: &str, rule: &str) -> impl Fn() -> u64 + use<> {
    counter(world, host, hook, rule, "packets ")
}

pub fn count_bytes(world: &World, host: &Host, hook: &str, rule: &str) -> impl Fn() -> u64 + use<> {
    counter(world, host, hook, rule, "bytes ")
}

fn counter(
    world: &World,
    host: &Host,
    hook: &str,
    rule: &str,
    unit: &'static str,
) -> impl Fn() -> u64 + use<> {
    let table = format!("inet count{}", fastrand::u32(..));
    world
        .shell(
            host,
            &format!(
                "nft 'add table {table} {{ chain c {{ type filter hook {hook} priority -400; \
                 {rule} counter; }}; }}'"
            ),
        )
        .ok();
    let host = host.clone();
    move || {
        host.command("nft")
            .args(["list table", &table])
            .ok()
            .split_once(unit)
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}
