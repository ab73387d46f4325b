//! Peers in processes of their own, which answer each message of tag 1 with the same bytes under
//! tag 2.

use crate::{neighbours::receive, simulator::info};
use libfabric::{
    Access, Address, AddressFormat, Caps, Domain, Endpoint, Memory, MemoryRegion, Peer,
    RemoteRegion,
};
use nix::{
    sys::{
        signal::{Signal, kill},
        wait::waitpid,
    },
    unistd::{ForkResult, Pid, fork},
};
use std::{
    error::Error,
    io::{Read, Write},
    os::unix::net::UnixDatagram,
    process::{Command, Stdio},
};
use support::{LONG, TestResult, pattern};

/// The length of the region of an `Other`, and of the longest message that it answers.
pub const ROOM: usize = 2 << 20;

pub struct Other {
    pub peer: Peer,
    /// If it has the capabilities for one.
    pub region: Option<RemoteRegion>,
    process: Option<Pid>,
}

impl Other {
    /// Forks one with the capabilities of `us`. This process must have no other thread inside
    /// libfabric.
    pub fn start(us: &Endpoint) -> Result<Self, Box<dyn Error>> {
        let (ours, theirs) = UnixDatagram::pair()?;
        let address = us.address()?;
        let caps = us.domain().info().caps();
        // SAFETY: the child uses nothing that it inherits, and leaves by `_exit`.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            nix::unistd::alarm::set(2 * LONG.as_secs() as u32);
            eprintln!(
                "the other process ended: {:?}",
                serve(caps, &address, &theirs)
            );
            // SAFETY: no preconditions.
            unsafe { libc::_exit(1) }
        };
        let peer = us.insert(&Address::from_bytes(&receive(&ours)?)?)?;
        Ok(Self {
            peer,
            region: RemoteRegion::from_bytes(&receive(&ours)?).ok(),
            process: Some(child),
        })
    }

    /// Starts `foreign.c`, which transmits through shm.
    pub fn start_in_c(us: &Endpoint) -> Result<Self, Box<dyn Error>> {
        let program = format!("{}/foreign", std::env::var("EFA_SIM_DIR")?);
        if !std::fs::exists(&program)? {
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/efa/foreign.c");
            let mut compiler = Command::new("cc");
            assert!(
                compiler
                    .args([source, "-lfabric", "-o", &program])
                    .env_remove("LD_PRELOAD")
                    .status()?
                    .success()
            );
        }
        #[expect(clippy::zombie_processes, reason = "`kill` waits for it")]
        let mut child = Command::new(program)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .ok_or("it is piped")?
            .write_all(us.address()?.as_raw_bytes())?;
        let mut address = [0; 32];
        child
            .stdout
            .take()
            .ok_or("it is piped")?
            .read_exact(&mut address)?;
        let peer = us.insert(&Address::from_raw_bytes(AddressFormat::EFA, &address)?)?;
        Ok(Self {
            peer,
            region: None,
            process: Some(Pid::from_raw(child.id() as i32)),
        })
    }

    /// A request of `len` bytes, and its answer.
    pub fn call(&self, us: &Endpoint, len: usize) -> TestResult {
        let answer = us.recv(vec![0u8; len]).tag(2).post()?;
        us.send(self.peer, pattern(len, 1))
            .tag(1)
            .post()?
            .wait_timeout(LONG)?;
        assert!(answer.wait_timeout(LONG)?.message() == pattern(len, 1));
        Ok(())
    }

    /// Returns once it has stopped, and the simulator's thread with it.
    pub fn stop(&self) -> TestResult {
        let process = self.process.ok_or("it has been killed")?;
        kill(process, Signal::SIGSTOP)?;
        waitpid(process, Some(nix::sys::wait::WaitPidFlag::WUNTRACED))?;
        Ok(())
    }

    pub fn kill(&mut self) {
        if let Some(process) = self.process.take() {
            kill(process, Signal::SIGKILL)
                .and_then(|()| waitpid(process, None))
                .unwrap();
        }
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        self.kill();
    }
}

fn serve(caps: Caps, parent: &Address, socket: &UnixDatagram) -> TestResult {
    let us = Endpoint::open(&Domain::open(&info(caps))?)?;
    let parent = us.insert(parent)?;
    let region = MemoryRegion::new(&us, &Memory::<u8>::zeroed(ROOM)?, Access::all()).ok();
    socket.send(&us.address()?.to_bytes())?;
    socket.send(
        &region
            .as_ref()
            .map(|region| region.remote().to_bytes())
            .unwrap_or_default(),
    )?;
    loop {
        let request = us.recv(vec![0u8; ROOM]).tag(1).post()?.wait_timeout(LONG)?;
        us.send(parent, request.message()).tag(2).wait()?;
    }
}
