//! What stands between an agent and its API: load balancers, proxies, and a front that misbehaves.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::spawn;

use marline_testbed::api::{Api, next_chunk};
use marline_testbed::{Host, eventually};

/// Serves each connection on a thread of its own.
fn listen(host: &Host, port: u16, serve: impl Fn(TcpStream) + Send + Sync + 'static) {
    let listener = host.namespace.run(|| TcpListener::bind(("0.0.0.0", port)));
    let (listener, serve) = (listener.unwrap().unwrap(), Arc::new(serve));
    spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            stream.set_nodelay(true).unwrap();
            spawn(move || serve(stream));
        }
    });
}

/// An HTTP request's lines, up to its body.
fn read_head(stream: &mut impl BufRead) -> Vec<String> {
    let lines = stream.lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).collect()
}

/// Takes a proxy's handshake, and returns what the client said in it.
pub type Greeting = fn(&mut TcpStream) -> String;

pub fn no_greeting(_: &mut TcpStream) -> String {
    String::new()
}

pub fn http_connect(client: &mut TcpStream) -> String {
    let head = read_head(&mut BufReader::new(&*client));
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    head.join("\n")
}

/// For a client with no login, which asks for a name.
pub fn socks5(client: &mut TcpStream) -> String {
    let read = |mut client: &TcpStream, length: usize| {
        let mut bytes = vec![0; length];
        client.read_exact(&mut bytes).unwrap();
        bytes
    };
    let methods = read(client, 2)[1];
    read(client, methods.into());
    client.write_all(&[5, 0]).unwrap();
    let length = read(client, 5)[4];
    let name = read(client, length.into());
    read(client, 2);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
    String::from_utf8(name).unwrap()
}

/// Passes TCP connections on to one server.
#[derive(Default)]
pub struct Relay {
    pub greetings: Mutex<Vec<String>>,
    clients: Mutex<Vec<TcpStream>>,
    /// How many of the clients are frozen.
    frozen: AtomicUsize,
}

impl Relay {
    pub fn start(host: &Host, port: u16, server: SocketAddr, greeting: Greeting) -> Arc<Relay> {
        let relay = Arc::<Relay>::default();
        let (shared, own) = (relay.clone(), host.clone());
        listen(host, port, move |mut client| {
            let said = greeting(&mut client);
            shared.greetings.lock().unwrap().push(said);
            let server = own.namespace.run(|| TcpStream::connect(server));
            let server = server.unwrap().unwrap();
            server.set_nodelay(true).unwrap();
            let index = {
                let mut clients = shared.clients.lock().unwrap();
                clients.push(client.try_clone().unwrap());
                clients.len() - 1
            };
            std::thread::scope(|scope| {
                scope.spawn(|| shared.copy(index, &client, &server));
                shared.copy(index, &server, &client);
            });
        });
        relay
    }

    fn copy(&self, index: usize, mut from: &TcpStream, mut to: &TcpStream) {
        let is_live = || index >= self.frozen.load(Ordering::SeqCst);
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if is_live() && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if is_live() {
            let _ = to.shutdown(Shutdown::Both);
        }
    }

    /// The open connections stay open and carry nothing more, as when a backend loses power.
    pub fn freeze(&self) {
        let open = self.clients.lock().unwrap().len();
        self.frozen.store(open, Ordering::SeqCst);
    }

    pub fn close_all(&self) {
        for client in self.clients.lock().unwrap().iter() {
            let _ = client.shutdown(Shutdown::Both);
        }
    }
}

/// Serves an API over plain HTTP, with the faults that a test sets.
#[derive(Default)]
pub struct Front {
    /// Requests whose first line has this text get this status.
    refusal: Mutex<Option<(&'static str, u16)>>,
    /// The events of the watches whose path has this text are held back.
    pub held: Mutex<Option<&'static str>>,
    /// The first line of each request.
    requests: Mutex<Vec<String>>,
    watches: Mutex<Vec<TcpStream>>,
}

impl Front {
    pub fn start(host: &Host, port: u16, api: Api) -> Arc<Front> {
        let front = Arc::<Front>::default();
        let shared = front.clone();
        listen(host, port, move |client| _ = shared.serve(&api, client));
        front
    }

    pub fn count(&self, text: &str) -> usize {
        let requests = self.requests.lock().unwrap();
        requests.iter().filter(|line| line.contains(text)).count()
    }

    /// Ends the open watches, and refuses from then on.
    pub fn refuse(&self, text: &'static str, status: u16) {
        *self.refusal.lock().unwrap() = Some((text, status));
        for watch in self.watches.lock().unwrap().drain(..) {
            let _ = watch.shutdown(Shutdown::Both);
        }
    }

    pub fn accept(&self) {
        *self.refusal.lock().unwrap() = None;
    }

    fn serve(&self, api: &Api, mut client: TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(client.try_clone()?);
        let head = read_head(&mut reader);
        let line = head.first().ok_or(io::ErrorKind::UnexpectedEof)?;
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let mut body = vec![0; header("content-length: ").map_or(0, |it| it.parse().unwrap())];
        reader.read_exact(&mut body)?;
        let (method, path) = line.rsplit_once(' ').unwrap().0.split_once(' ').unwrap();
        let refusal = *self.refusal.lock().unwrap();
        self.requests.lock().unwrap().push(line.clone());
        let (status, answer) = match refusal.filter(|(text, _)| line.contains(text)) {
            Some((_, status)) => (status, "".into()),
            None if path.contains("watch=1") => return self.watch(api, path, client),
            None => api.try_send(method, path, header("content-type: ").unwrap(), &body)?,
        };
        let response = format!("HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{answer}");
        client.write_all(response.as_bytes())
    }

    fn watch(&self, api: &Api, path: &str, mut client: TcpStream) -> io::Result<()> {
        self.watches.lock().unwrap().push(client.try_clone()?);
        let (status, mut events) = api.stream(path);
        write!(client, "HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n")?;
        while let chunk = next_chunk(&mut events)?
            && !chunk.is_empty()
        {
            let is_held = || {
                self.held
                    .lock()
                    .unwrap()
                    .is_some_and(|it| path.contains(it))
            };
            eventually(false, is_held);
            client.write_all(&chunk)?;
        }
        client.shutdown(Shutdown::Both)
    }
}
