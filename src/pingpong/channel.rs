//! The way through the fabric to the other end, on any type of endpoint.

use super::{Role, control::Control};
use crate::Outcome;
use libfabric::{
    Access, Address, Caps, Connection, Domain, Endpoint, EndpointType, Hints, Info, Listener,
    Local, Memory, MemoryRegion, Op, Peer, Received, RegionSlice, Waiting,
};
use std::thread;

const TAG: u64 = 1234;

pub type Slice = RegionSlice<u8, Local>;

pub struct Channel {
    way: Way,
    is_tagged: bool,
    inject_size: usize,
    pub domain: Domain<Local>,
}

enum Way {
    Connectionless(Endpoint<Local>, Peer),
    Connected(Connection<Local>),
}

impl Channel {
    /// The server speaks first, so that the client can choose an interface that reaches it.
    pub fn open(hints: Hints, role: Role, control: &mut Control) -> Outcome<Self> {
        let server = (role == Role::Client)
            .then(|| control.receive_address())
            .transpose()?;
        let info = server.iter().fold(hints, towards).first()?;
        let domain = Domain::open_as::<Local>(&info)?;
        if thread::available_parallelism().is_ok_and(|cores| cores.get() > 1) {
            domain.set_waiting(Waiting::Spin);
        }
        let way = match (info.endpoint_type(), server) {
            (EndpointType::Msg, Some(server)) => Way::Connected(
                Connection::connect(&domain, &server, &[]).wait_timeout(control.timeout)?,
            ),
            (EndpointType::Msg, None) => {
                let listener = Listener::open(&domain)?;
                control.send_address(&listener.address()?)?;
                let request = listener.wait_request(control.timeout)?;
                Way::Connected(request.accept(&domain, &[]).wait_timeout(control.timeout)?)
            }
            (_, server) => {
                let endpoint = Endpoint::open(&domain)?;
                control.send_address(&endpoint.address()?)?;
                let peer =
                    endpoint.insert(&server.map_or_else(|| control.receive_address(), Ok)?)?;
                Way::Connectionless(endpoint, peer)
            }
        };
        // Like the C program, go by what the provider granted.
        Ok(Self {
            way,
            is_tagged: info.caps().contains(Caps::TAGGED),
            inject_size: info.inject_size(),
            domain,
        })
    }

    pub fn info(&self) -> &Info {
        self.domain.info()
    }

    /// Registered memory, with every page present.
    pub fn region(&self, len: usize) -> Outcome<MemoryRegion<u8, Local>> {
        let memory = Memory::zeroed(len)?;
        memory.write(0, &vec![0; len])?;
        Ok(match &self.way {
            Way::Connectionless(endpoint, _) => {
                MemoryRegion::new(endpoint, &memory, Access::empty())?
            }
            Way::Connected(connection) => MemoryRegion::new(connection, &memory, Access::empty())?,
        })
    }

    #[inline]
    pub fn send(&self, message: Slice) -> Outcome<Op<Slice, Local>> {
        let is_small = message.len() <= self.inject_size;
        let send = match &self.way {
            Way::Connectionless(endpoint, peer) => endpoint.send(*peer, message),
            Way::Connected(connection) => connection.send(message),
        };
        let send = if self.is_tagged { send.tag(TAG) } else { send };
        Ok(if is_small {
            send.inject().post()
        } else {
            send.post()
        }?)
    }

    #[inline]
    pub fn receive(&self, buffer: Slice) -> Outcome<Op<Received<Slice>, Local>> {
        let receive = match &self.way {
            Way::Connectionless(endpoint, _) => endpoint.recv(buffer),
            Way::Connected(connection) => connection.recv(buffer),
        };
        Ok(if self.is_tagged {
            receive.tag(TAG).post()
        } else {
            receive.post()
        }?)
    }
}

fn towards(hints: Hints, server: &Address) -> Hints {
    let hints = hints.address_format(server.format());
    match server.socket_address() {
        Some(at) => hints.destination(&at.ip().to_string(), &at.port().to_string()),
        None => hints,
    }
}
