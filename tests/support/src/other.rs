//! A peer in a process of its own, which a test can stop or kill.

use crate::{LONG, Link, TestResult, info, pattern, process::this_test};
use libfabric::{
    Access, Address, Caps, Domain, Endpoint, Info, Memory, MemoryRegion, Peer, RemoteRegion,
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{
    env, fs,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Stdio,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

const ROLE: &str = "TEST_OTHER_PROCESS";
/// The longest request, and the length of the other's region.
const ROOM: usize = 1 << 20;
const REQUEST: u64 = 1;
const ANSWER: u64 = 2;

/// A process that knows this one's endpoint, answers each [`call`](Self::call), and sends what it
/// is told to.
///
/// It is this same test, run again, so the test must begin with [`Other::serve_if_asked`], as
/// `cases!` does.
#[derive(Debug)]
pub struct Other {
    /// Where its endpoint is.
    pub address: Address,
    /// With `Caps::RMA` or `Caps::ATOMIC`, a mebibyte of `pattern(_, 0)` that can be read and
    /// written.
    pub region: Option<RemoteRegion>,
    link: Link,
}

impl Other {
    /// Starts one with the provider and the capabilities of `us`.
    pub fn start(us: &Endpoint) -> Result<Self, Box<dyn std::error::Error>> {
        Self::start_at(us, "", "")
    }

    /// The same, with this source address, unless both parts are empty.
    pub fn start_at(
        us: &Endpoint,
        node: &str,
        service: &str,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let wanted = Caps::MSG
            | Caps::TAGGED
            | Caps::RMA
            | Caps::ATOMIC
            | Caps::COLLECTIVE
            | Caps::DIRECTED_RECV;
        let caps = us.info().caps() & wanted | Caps::TAGGED;
        Self::start_as(us, us.info().provider(), caps, node, service)
    }

    /// The same, with a provider and capabilities of its own.
    pub fn start_as(
        us: &Endpoint,
        provider: &str,
        caps: Caps,
        node: &str,
        service: &str,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = this_test(&[]);
        command.env(ROLE, format!("{provider} {} {node} {service}", caps.bits()));
        let child = command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        drop(command);
        let mut link = Link::new(ours, Some(child));
        link.send(&us.address()?.to_bytes())?;
        let address = Address::from_bytes(&link.receive()?)?;
        let region = RemoteRegion::from_bytes(&link.receive()?).ok();
        Ok(Self {
            address,
            region,
            link,
        })
    }

    /// Has it send `pattern(len, tag as u8)` with `tag`.
    pub fn send(&mut self, len: usize, tag: u64) -> TestResult {
        Ok(self
            .link
            .send(&[(len as u64).to_ne_bytes(), tag.to_ne_bytes()].concat())?)
    }

    /// Sends the process that `peer` stands for a request of `len` bytes, and checks its answer.
    pub fn call(us: &Endpoint, peer: Peer, len: usize) -> TestResult {
        let answer = us.recv(vec![0u8; len]).tag(ANSWER).post()?;
        let request = us.send(peer, pattern(len, 1)).tag(REQUEST).post()?;
        assert!(
            answer.wait_timeout(LONG)?.message() == pattern(len, 1),
            "the answer is wrong"
        );
        request.wait_timeout(LONG)?;
        Ok(())
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.link.child_id().expect("it has not been killed")
    }

    /// Returns once it has stopped.
    pub fn stop(&self) -> TestResult {
        kill(Pid::from_raw(self.id() as i32), Signal::SIGSTOP)?;
        let start = Instant::now();
        for task in fs::read_dir(format!("/proc/{}/task", self.id()))? {
            let status = task?.path().join("status");
            while fs::read_to_string(&status).is_ok_and(|text| !text.contains("(stopped)")) {
                assert!(start.elapsed() < LONG, "it did not stop");
                thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Lets it go on after [`stop`](Self::stop).
    pub fn resume(&self) -> TestResult {
        Ok(kill(Pid::from_raw(self.id() as i32), Signal::SIGCONT)?)
    }

    /// Kills it. Its files stay, as on a real host, until this value is dropped.
    pub fn kill(&mut self) {
        self.link.kill_and_leave_files();
    }

    /// Lets it close its endpoint and exit.
    pub fn finish(mut self) -> TestResult {
        self.link.send(&[])?;
        self.link.finish()
    }

    /// In a process that [`start`](Self::start) made, does that one's work and exits.
    pub fn serve_if_asked() {
        let Ok(role) = env::var(ROLE) else { return };
        let [provider, caps, node, service] = role.split(' ').collect::<Vec<_>>()[..] else {
            panic!("bad role {role}")
        };
        let caps = Caps::from_bits_retain(caps.parse().expect("the capabilities are a number"));
        let info = match (node, service) {
            ("", "") => info(provider, caps),
            _ => crate::hints(provider)
                .caps(caps)
                .source(node, service)
                .first()
                .expect("the source is usable"),
        };
        serve(&info).unwrap_or_else(|error| panic!("the other process failed: {error}"));
        std::process::exit(0);
    }
}

fn serve(info: &Info) -> TestResult {
    const LIFETIME: Duration = Duration::from_secs(150);
    let mut link = Link::to_parent();
    let us = Endpoint::open(&Domain::open(info)?)?;
    let parent = us.insert(&Address::from_bytes(&link.receive()?)?)?;
    let is_target = info.caps().intersects(Caps::RMA | Caps::ATOMIC);
    let expose = || MemoryRegion::new(&us, &Memory::from_vec(pattern(ROOM, 0)), Access::all());
    let region = is_target.then(expose).transpose()?;
    link.send(&us.address()?.to_bytes())?;
    link.send(
        &region
            .as_ref()
            .map(|region| region.remote().to_bytes())
            .unwrap_or_default(),
    )?;

    let (sender, commands) = mpsc::channel();
    link.set_timeout(LIFETIME);
    thread::spawn(move || {
        while let Ok(command) = link.receive() {
            let Some((len, tag)) = command
                .split_first_chunk()
                .and_then(|(len, rest)| Some((len, rest.first_chunk()?)))
            else {
                return;
            };
            let _ = sender.send((u64::from_ne_bytes(*len) as usize, u64::from_ne_bytes(*tag)));
        }
    });
    let mut request = us.recv(vec![0u8; ROOM]).tag(REQUEST).post()?;
    let start = Instant::now();
    while start.elapsed() < LIFETIME {
        match commands.try_recv() {
            Ok((len, tag)) => {
                drop(us.send(parent, pattern(len, tag as u8)).tag(tag).post()?);
                continue;
            }
            Err(mpsc::TryRecvError::Disconnected) => break,
            Err(mpsc::TryRecvError::Empty) => {}
        }
        if request.done_within(Duration::from_millis(20)) {
            let received = request.wait()?;
            drop(
                us.send(parent, received.message().to_vec())
                    .tag(ANSWER)
                    .post()?,
            );
            request = us.recv(received.into_buffer()).tag(REQUEST).post()?;
        }
    }
    Ok(())
}
