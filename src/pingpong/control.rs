//! The TCP connection on which the two ends exchange addresses and keep in step.

use super::wire::{self, Kind, Message};
use crate::{Outcome, child::GLANCE};
use libfabric::{Address, AddressFormat};
use socket2::{Socket, Type};
use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

/// How long a client tries a port that refuses it, so that both ends can be started together.
const HEAD_START: Duration = Duration::from_secs(2);
const GONE: &str = "the other end has gone";

/// Called again and again during a wait, to keep the fabric moving.
pub type Idle<'a> = &'a dyn Fn() -> libfabric::Result<()>;

pub struct Control {
    stream: TcpStream,
    inbox: Vec<u8>,
    is_closed: bool,
    pub timeout: Duration,
}

impl Control {
    pub fn new(stream: TcpStream, timeout: Duration) -> Outcome<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_millis(1)))?;
        Ok(Self {
            stream,
            inbox: Vec::new(),
            is_closed: false,
            timeout,
        })
    }

    pub fn connect(from: SocketAddr, to: SocketAddr, timeout: Duration) -> Outcome<Self> {
        let attempt = || -> io::Result<TcpStream> {
            let socket = Socket::new(socket2::Domain::for_address(to), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&from.into())?;
            socket.connect_timeout(&to.into(), timeout)?;
            Ok(socket.into())
        };
        let start = Instant::now();
        let patience = HEAD_START.min(timeout);
        loop {
            match attempt() {
                Ok(stream) => return Self::new(stream, timeout),
                Err(error)
                    if error.kind() == ErrorKind::ConnectionRefused
                        && start.elapsed() < patience =>
                {
                    thread::sleep(4 * GLANCE);
                }
                Err(error) => return Err(format!("cannot connect to {to}: {error}").into()),
            }
        }
    }

    pub fn send(&mut self, message: &Message) -> Outcome {
        self.stream
            .write_all(&message.encode())
            .map_err(|error| format!("{GONE}: {error}").into())
    }

    pub fn receive(&mut self, kind: Kind, idle: Idle<'_>) -> Outcome<Message> {
        let start = Instant::now();
        loop {
            let parsed = wire::parse(kind, &self.inbox);
            if let Some((message, len)) =
                parsed.map_err(|fault| format!("bad control message: {fault}"))?
            {
                self.inbox.drain(..len);
                return Ok(message);
            }
            self.check(start)?;
            idle()?;
        }
    }

    pub fn send_address(&mut self, address: &Address) -> Outcome {
        self.send(&Message::Name {
            format: address.format().as_raw(),
            address: address.as_raw_bytes().into(),
        })
    }

    pub fn receive_address(&mut self) -> Outcome<Address> {
        let Message::Name { format, address } = self.receive(Kind::Name, &|| Ok(()))? else {
            unreachable!("the parser gives the kind that it is asked for")
        };
        let address = Address::from_raw_bytes(AddressFormat::from_raw(format), &address);
        Ok(address.map_err(|error| error.context("the other end's address"))?)
    }

    /// Fails if a wait that began at `start` is in vain; otherwise reads what arrives within a
    /// moment.
    ///
    /// A closed connection fails only the next call, so that the caller first sees what was sent
    /// before.
    pub fn check(&mut self, start: Instant) -> Outcome {
        if self.is_closed {
            return Err(GONE.into());
        }
        if start.elapsed() > self.timeout {
            let advice = "both ends need the same -p, -e, -m, -S and -I";
            return Err(format!(
                "nothing came from the other end for {:?}; {advice}",
                self.timeout
            )
            .into());
        }
        let mut bytes = [0; wire::MAX_ADDRESS_LEN];
        if self.inbox.len() > 2 * bytes.len() {
            return Err("bad control message: the other end does not wait for its turn".into());
        }
        match self.stream.read(&mut bytes) {
            Ok(count @ 1..) => self.inbox.extend(&bytes[..count]),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Ok(0) | Err(_) => self.is_closed = true,
        }
        Ok(())
    }

    /// Waits for the other end to close too, which it does once it needs nothing more from ours.
    pub fn close(&mut self, idle: Idle<'_>) -> Outcome {
        // This fails only if the other end has closed already.
        let _ = self.stream.shutdown(Shutdown::Write);
        let start = Instant::now();
        while !self.is_closed {
            idle()?;
            self.check(start)?;
        }
        Ok(())
    }
}
