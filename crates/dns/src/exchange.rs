//! One query to one server.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use hickory_proto::op::ResponseCode;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{sleep, timeout, timeout_at};

use crate::edns::Edns;
use crate::packet::{HEADER_BYTES, Packet, flag};
use crate::wire::{Transport, read_framed, write_framed};

/// A longer datagram is cut, and so counts as truncated.
const MAX_DATAGRAM_BYTES: usize = 4096;
const RETRANSMIT_INTERVAL: Duration = Duration::from_secs(1);
/// After this, a truncated answer is better than none.
const TCP_TIMEOUT: Duration = Duration::from_secs(2);

/// Goes on until there is an answer or an error, so the caller sets the time limit. `transport` is
/// the one by which the client asked.
pub async fn exchange(
    server: SocketAddr,
    query: &Packet,
    transport: Transport,
) -> io::Result<Packet> {
    let answer = ask(server, query, transport).await?;
    // That is how a server without EDNS answers a query with it.
    let is_rejected = matches!(
        answer.response_code(),
        ResponseCode::FormErr | ResponseCode::NotImp
    );
    if is_rejected && matches!(query.records[..], [only] if only.is_opt()) {
        let mut plain = query.clone();
        plain.remove_opt();
        return ask(server, &plain, transport).await;
    }
    Ok(answer)
}

/// UDP comes first even for a TCP client, as it is quicker. But that client may have chosen TCP
/// because datagrams do not get through.
async fn ask(server: SocketAddr, query: &Packet, transport: Transport) -> io::Result<Packet> {
    let mut by_datagram = pin!(ask_for_whole(server, query));
    if transport == Transport::Udp {
        return by_datagram.await;
    }
    let by_stream = async {
        sleep(RETRANSMIT_INTERVAL).await;
        over_tcp(server, query).await
    };
    tokio::select! {
        answer = &mut by_datagram => match answer {
            Ok(answer) => Ok(answer),
            Err(_) => over_tcp(server, query).await,
        },
        Ok(answer) = by_stream => Ok(answer),
    }
}

/// Asks over UDP, and if the answer is truncated, in the ways that have more room.
async fn ask_for_whole(server: SocketAddr, query: &Packet) -> io::Result<Packet> {
    let answer = over_udp(server, query).await?;
    if !answer.has_flag(flag::TC) {
        return Ok(answer);
    }
    if let Ok(Ok(whole)) = timeout(TCP_TIMEOUT, over_tcp(server, query)).await {
        return Ok(whole);
    }
    if query.records.is_empty() {
        let mut roomy = query.clone();
        roomy.push_opt(&Edns::default().for_upstream());
        if let Ok(Ok(longer)) = timeout(RETRANSMIT_INTERVAL, over_udp(server, &roomy)).await
            && longer.response_code() == answer.response_code()
        {
            return Ok(longer);
        }
    }
    Ok(answer)
}

/// The ID comes from the kernel, since whoever can predict it can forge the answer.
fn with_random_id(query: &Packet) -> io::Result<Packet> {
    let mut bytes = [0; 2];
    getrandom(&mut bytes[..], GetRandomFlags::empty())?;
    let mut query = query.clone();
    query.set_id(u16::from_ne_bytes(bytes));
    Ok(query)
}

/// Returns `None` if the bytes are no answer to the query. What it returns has the question.
fn answer_in(bytes: &[u8], query: &Packet) -> Option<Packet> {
    let mut header = *bytes.first_chunk::<HEADER_BYTES>()?;
    let answer = Packet::parse(bytes).or_else(|| {
        // The counts follow the ID and the flags.
        header[4..].fill(0);
        Packet::parse(&header)
    })?;
    if answer.id() != query.id() || !answer.has_flag(flag::QR) {
        return None;
    }
    if answer.question_count() > 0 {
        return answer.has_question_of(query).then_some(answer);
    }
    // A server that cannot read a query, or fit its answer, may send the header alone.
    let says_nothing_of_the_name = answer.has_flag(flag::TC)
        || !matches!(
            answer.response_code(),
            ResponseCode::NoError | ResponseCode::NXDomain
        );
    says_nothing_of_the_name.then(|| Packet::with_question(answer.flags(), query.question()))
}

/// Against forged answers, each query has its own socket, and so a random port, and `connect` shuts
/// out other senders.
async fn over_udp(server: SocketAddr, query: &Packet) -> io::Result<Packet> {
    let any: IpAddr = if server.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    let query = with_random_id(query)?;
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        socket.send(&query.bytes).await?;
        let again = tokio::time::Instant::now() + RETRANSMIT_INTERVAL;
        while let Ok(received) = timeout_at(again, socket.recv(&mut buffer)).await {
            if let Some(answer) = answer_in(&buffer[..received?], &query) {
                return Ok(answer);
            }
        }
    }
}

async fn over_tcp(server: SocketAddr, query: &Packet) -> io::Result<Packet> {
    let query = with_random_id(query)?;
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, &query.bytes).await?;
    answer_in(&read_framed(&mut stream, u16::MAX.into()).await?, &query)
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}
