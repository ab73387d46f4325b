//! Hosts as network namespaces. The test's own has a bridge, and each other host a veth to it.
//!
//! No namespace has a name, so each ends with its last process, and nothing is left to clean up.

use std::{
    env,
    error::Error,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};
use support::{LONG, TestResult, isolated_with_network, script};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub const THIS_HOST: u8 = 1;
/// Every host's one interface.
const WIRE: &str = "wire";
const HOST_NUMBER: &str = "FAULTS_HOST";
const HOST_PROVIDER: &str = "FAULTS_PROVIDER";

/// In a range that is reserved for documentation.
pub fn ip(number: u8) -> String {
    format!("192.0.2.{number}")
}

/// Runs `test` in a process and a network of its own, in which libfabric takes the wire.
pub fn in_own_network(test: impl FnOnce() -> TestResult) {
    let interfaces = [
        "FI_TCP_IFACE",
        "FI_SOCKETS_IFACE",
        "FI_UDP_IFACE",
        "FI_NET_IFACE",
    ]
    .map(|name| (name, WIRE));
    isolated_with_network(&[], &interfaces, test);
}

/// Runs a command of plain words, here or in the network of process `inside`.
fn run(inside: Option<u32>, line: &str) -> Result<String> {
    let line = inside.map_or(line.into(), |id| {
        format!("nsenter --net --target {id} {line}")
    });
    let words: Vec<_> = line.split_whitespace().collect();
    let output = Command::new(words[0])
        .args(&words[1..])
        .output()
        .map_err(|error| format!("{line}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{line}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// One packet for each segment, so that a share of packets means that; and quick retransmission,
/// for a short test.
fn bring_up(number: u8) -> TestResult {
    run(None, &format!("ip link set {WIRE} gso_max_segs 1 up"))?;
    run(
        None,
        &format!("ip address add {}/24 dev {WIRE} noprefixroute", ip(number)),
    )?;
    run(
        None,
        &format!(
            "ip route add {}/24 dev {WIRE} rto_min 10ms quickack 1 congctl reno",
            ip(0)
        ),
    )?;
    Ok(())
}

pub fn add_switch() -> TestResult {
    // A bridge with no address of its own takes a port's, and changes it as ports come and go.
    run(
        None,
        &format!("ip link add {WIRE} address 02:00:00:00:00:01 type bridge"),
    )?;
    bring_up(THIS_HOST)
}

pub fn corrupt_long_packets() -> TestResult {
    Filter::add(None, "meta length > 4000 @th,2000,32 set 0").map(drop)
}

/// Lines between the test and another host's process, outside the network.
pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn send(&mut self, text: impl ToString) -> io::Result<()> {
        writeln!(self.0.get_mut(), "{}", text.to_string())
    }

    pub fn receive(&mut self) -> Result<String> {
        let mut line = String::new();
        if self.0.read_line(&mut line)? == 0 {
            Err("the other process has ended".into())
        } else {
            Ok(line.trim().into())
        }
    }
}

/// What another host's process is told.
pub struct Part {
    pub number: u8,
    pub provider: String,
    pub line: Line,
}

/// In another host's process, waits for its cable, and gives its part.
pub fn join() -> Result<Option<Part>> {
    let Ok(number) = env::var(HOST_NUMBER) else {
        return Ok(None);
    };
    let number = number.parse()?;
    let mut line = Line(BufReader::new(
        io::stdin().as_fd().try_clone_to_owned()?.into(),
    ));
    line.send("started")?;
    line.receive()?;
    bring_up(number)?;
    Ok(Some(Part {
        number,
        provider: env::var(HOST_PROVIDER)?,
        line,
    }))
}

/// Another host. Dropping it ends its process.
pub struct Host {
    pub number: u8,
    pub line: Line,
    process: Child,
    /// Keeps the namespace when the process has gone: its kernel still answers, as when a program
    /// crashes.
    network: Option<File>,
}

impl Host {
    /// Starts the current test again, where [`join`] tells it what it is.
    pub fn start(number: u8, provider: &str) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(LONG))?;
        let mut command = Command::new(script("with-own-network"));
        command.arg(env::current_exe()?).args([
            thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
        ]);
        command
            .env(HOST_NUMBER, number.to_string())
            .env(HOST_PROVIDER, provider);
        let process = command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self {
            number,
            line: Line(BufReader::new(ours)),
            process,
            network: None,
        })
    }

    pub fn plug_in(&mut self) -> TestResult {
        let number = self.number;
        let id = self.process.id();
        self.line.receive()?;
        self.network = Some(File::open(format!("/proc/{id}/ns/net"))?);
        run(
            None,
            &format!(
                "ip link add port{number} up master {WIRE} type veth peer name {WIRE} netns {id}"
            ),
        )?;
        Ok(self.line.send("plugged in")?)
    }

    /// Sends `STOP`, `CONT` or `KILL`, and waits until it has taken effect in every thread.
    pub fn signal(&self, name: &str) -> TestResult {
        let id = self.process.id();
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {id}")])
                .status()?
                .success()
        );
        let state = match name {
            "STOP" => ") T ",
            "KILL" => ") Z ",
            _ => return Ok(()),
        };
        eventually(name, || {
            thread::sleep(Duration::from_millis(1));
            let mut threads = fs::read_dir(format!("/proc/{id}/task"))?.flatten();
            Ok(threads.all(|task| {
                fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(state))
            }))
        })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn eventually(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> TestResult {
    let start = Instant::now();
    while !is_done()? {
        assert!(start.elapsed() < LONG, "still waiting for {what}");
    }
    Ok(())
}

/// An nftables rule on arriving packets, so that their sender learns nothing.
pub struct Filter {
    inside: Option<u32>,
    table: String,
}

impl Filter {
    /// Drops what comes from `sender` and meets `condition`.
    pub fn on_this_host(sender: &Host, condition: &str) -> Result<Self> {
        Self::add(
            None,
            &format!("ip saddr {} {condition} counter drop", ip(sender.number)),
        )
    }

    /// Drops what comes to `host` and meets `condition`.
    pub fn on(host: &Host, condition: &str) -> Result<Self> {
        Self::add(
            Some(host.process.id()),
            &format!("{condition} counter drop"),
        )
    }

    fn add(inside: Option<u32>, rule: &str) -> Result<Self> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let table = format!("ip fault{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let chain = format!("add chain {table} arriving {{ type filter hook input priority 0 ; }}");
        run(
            inside,
            &format!("nft add table {table} ; {chain} ; add rule {table} arriving {rule}"),
        )?;
        Ok(Self { inside, table })
    }

    pub fn drops(&self) -> Result<u64> {
        let listing = run(self.inside, &format!("nft list table {}", self.table))?;
        Ok(listing
            .split_whitespace()
            .skip_while(|word| *word != "packets")
            .nth(1)
            .ok_or("no counter")?
            .parse()?)
    }

    pub fn await_drops(&self, mut meanwhile: impl FnMut()) -> TestResult {
        eventually("a dropped packet", || {
            meanwhile();
            Ok(self.drops()? > 0)
        })
    }

    pub fn remove(self) -> TestResult {
        run(self.inside, &format!("nft delete table {}", self.table)).map(drop)
    }
}
