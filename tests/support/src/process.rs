//! Running a test, or one side of it, in a process of its own. The test binary is started again for
//! just that test.

use crate::{LONG, TestResult, info};
use libfabric::{Address, Caps, Domain, Endpoint, Info, Peer, Threading};
use std::{
    env,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const ISOLATED: &str = "TEST_ISOLATED";
const SECOND: &str = "TEST_SECOND_PROCESS";
const FINISHED: &str = "the isolated test has finished";

/// A file in the project's `scripts` folder.
pub fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../scripts")
        .join(name)
}

/// This test alone, under `wrappers`, and killed if it hangs.
pub(crate) fn this_test(wrappers: &[PathBuf]) -> Command {
    let name = thread::current()
        .name()
        .expect("it is called on the test's own thread")
        .to_owned();
    let mut words: Vec<PathBuf> = wrappers.to_vec();
    words.push(env::current_exe().expect("the test binary has a path"));
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .args([&name, "--include-ignored", "--exact", "--nocapture"])
        .env("IPATH_NO_BACKTRACE", "1");
    command
}

/// Reports that this test does not apply here, and why.
pub fn skip(reason: &str) {
    // Not `eprintln`, which the harness hides for a test that passes.
    let notice = format!(
        "SKIPPED {}: {reason}\n",
        thread::current().name().unwrap_or("a test")
    );
    io::stderr()
        .write_all(notice.as_bytes())
        .expect("standard error is open");
}

/// Runs `test` in a fresh process. It must be all that its `#[test]` does.
#[track_caller]
pub fn isolated(test: impl FnOnce() -> TestResult) {
    isolated_under(&[], &[], test);
}

/// Like [`isolated`], under these of the project's scripts, and with these variables.
/// `TEST_TIME_LIMIT` is how many seconds it may take.
#[track_caller]
pub fn isolated_under(
    scripts: &[&str],
    variables: &[(&str, &str)],
    test: impl FnOnce() -> TestResult,
) {
    if env::var_os(ISOLATED).is_some() {
        test().unwrap_or_else(|error| panic!("{error}"));
        return println!("{FINISHED}");
    }
    let seconds = env::var("TEST_TIME_LIMIT").unwrap_or_else(|_| "180".into());
    let limit = ["timeout", "--signal=KILL", &seconds].map(PathBuf::from);
    let wrappers: Vec<_> = limit
        .into_iter()
        .chain(scripts.iter().map(|name| script(name)))
        .collect();
    let output = this_test(&wrappers)
        .env(ISOLATED, "1")
        .envs(variables.iter().copied())
        .output()
        .expect("it starts");
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && out.contains(FINISHED),
        "{}\n{out}\n{err}",
        output.status
    );
    print!("{out}");
}

/// Like [`isolated_under`], in a network that has only loopback. Without the privilege for that, it
/// is skipped, except in CI.
#[track_caller]
pub fn isolated_with_network(
    scripts: &[&str],
    variables: &[(&str, &str)],
    test: impl FnOnce() -> TestResult,
) {
    // A device stays in the network that it was made in, which its script has closed already.
    if env::var_os("TEST_NETWORK_IS_CLOSED").is_some() {
        return isolated_under(scripts, variables, test);
    }
    let probe = Command::new(script("with-own-network"))
        .arg("true")
        .output()
        .expect("the script starts");
    if !probe.status.success() {
        let reason = format!(
            "cannot make a network namespace: {}",
            String::from_utf8_lossy(&probe.stderr).trim()
        );
        assert!(
            env::var_os("CI").is_none() && env::var_os(ISOLATED).is_none(),
            "{reason}"
        );
        return skip(&reason);
    }
    // By default, each thread of the sockets provider spins for 10 ms after every event.
    let variables = [variables, &[("FI_SOCKETS_PE_WAITTIME", "0")]].concat();
    isolated_under(
        &[&["with-own-network"], scripts].concat(),
        &variables,
        || {
            let addresses = Command::new("ip").args(["-oneline", "address"]).output()?;
            assert!(
                addresses.status.success() && addresses.stdout.is_empty(),
                "this is not a new namespace"
            );
            assert!(
                Command::new("ip")
                    .args(["link", "set", "lo", "up"])
                    .status()?
                    .success()
            );
            test()
        },
    );
}

/// On each provider, runs `first` here and `second` in another process. A `#[test]` can call it
/// once.
#[track_caller]
pub fn two_processes(
    providers: &[impl AsRef<str>],
    caps: Caps,
    first: impl Fn(&Info, &mut Link) -> TestResult,
    second: impl Fn(&Info, &mut Link) -> TestResult,
) {
    if let Ok(provider) = env::var(SECOND) {
        second(&info(&provider, caps), &mut Link::to_parent())
            .unwrap_or_else(|error| panic!("{error}"));
        std::process::exit(0);
    }
    for provider in providers.iter().map(AsRef::as_ref) {
        let (ours, theirs) = UnixStream::pair().expect("there are descriptors to spare");
        let child = this_test(&[])
            .env(SECOND, provider)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn();
        let info = info(provider, caps);
        let mut link = Link::new(ours, Some(child.expect("it starts")));
        println!("on {info}");
        first(&info, &mut link)
            .and_then(|()| link.finish())
            .unwrap_or_else(|error| panic!("on {info}: {error}"));
    }
}

/// Runs `test` here as rank 0, with a link to each of the other processes, and in each of those
/// with a link to this one. A `#[test]` can call it once.
#[track_caller]
pub fn many_processes(count: usize, test: impl Fn(usize, &mut [Link]) -> TestResult) {
    if let Ok(rank) = env::var(SECOND) {
        test(
            rank.parse().expect("it is a rank"),
            &mut [Link::to_parent()],
        )
        .unwrap_or_else(|error| panic!("rank {rank}: {error}"));
        std::process::exit(0);
    }
    let start = |rank: usize| {
        let (ours, theirs) = UnixStream::pair().expect("there are descriptors to spare");
        let mut command = this_test(&[]);
        command
            .env(SECOND, rank.to_string())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null());
        Link::new(ours, Some(command.spawn().expect("it starts")))
    };
    let mut links: Vec<Link> = (1..count).map(start).collect();
    let result = test(0, &mut links).and_then(|()| links.iter_mut().try_for_each(Link::finish));
    result.unwrap_or_else(|error| panic!("rank 0: {error}"));
}

/// A channel to the other process of a test.
#[derive(Debug)]
pub struct Link {
    stream: UnixStream,
    child: Option<Child>,
    /// The id of a child that was killed, and whose files are still there.
    killed: Option<u32>,
}

impl Link {
    pub(crate) fn new(stream: UnixStream, child: Option<Child>) -> Self {
        stream
            .set_read_timeout(Some(LONG))
            .expect("the timeout is not zero");
        Self {
            stream,
            child,
            killed: None,
        }
    }

    pub(crate) fn to_parent() -> Self {
        Self::new(
            io::stdin()
                .as_fd()
                .try_clone_to_owned()
                .expect("the link is standard input")
                .into(),
            None,
        )
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.stream
            .set_read_timeout(Some(timeout))
            .expect("the timeout is not zero");
    }

    /// Sends one message.
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream
            .write_all(&[&(bytes.len() as u32).to_ne_bytes(), bytes].concat())
    }

    /// Receives one message.
    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut len = [0; 4];
        self.stream.read_exact(&mut len)?;
        let mut bytes = vec![0; u32::from_ne_bytes(len) as usize];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Returns once both processes have called it, or `meet_while_polling`.
    pub fn meet(&mut self) -> io::Result<()> {
        self.send(&[])?;
        self.receive().map(drop)
    }

    /// Like [`meet`](Self::meet), and keeps `domain` moving meanwhile.
    pub fn meet_while_polling<M: Threading>(&mut self, domain: &Domain<M>) -> TestResult {
        self.send(&[])?;
        let start = Instant::now();
        let mut len = [0; 4];
        self.stream.set_nonblocking(true)?;
        while self
            .stream
            .read_exact(&mut len)
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
            assert!(start.elapsed() < LONG, "the other process did not come");
            domain.progress()?;
            thread::yield_now();
        }
        Ok(self.stream.set_nonblocking(false)?)
    }

    /// Exchanges addresses with the other process, and gives its endpoint as a peer.
    pub fn introduce<M: Threading>(
        &mut self,
        endpoint: &Endpoint<M>,
    ) -> Result<Peer, Box<dyn std::error::Error>> {
        self.send(&endpoint.address()?.to_bytes())?;
        let peer = endpoint.insert(&Address::from_bytes(&self.receive()?)?)?;
        self.meet()?;
        Ok(peer)
    }

    /// The second process's id, in the first.
    pub fn child_id(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// Kills the second process, and removes the shared memory that it leaves.
    pub fn kill(&mut self) {
        self.kill_and_leave_files();
        let Some(id) = self.killed.take() else { return };
        let files = std::fs::read_dir("/dev/shm")
            .into_iter()
            .flatten()
            .flatten();
        for file in files.filter(|file| {
            file.file_name()
                .to_string_lossy()
                .starts_with(&format!("{id}:"))
        }) {
            let _ = std::fs::remove_file(file.path());
        }
    }

    pub(crate) fn kill_and_leave_files(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
            self.killed = Some(child.id());
        }
    }

    pub(crate) fn finish(&mut self) -> TestResult {
        let start = Instant::now();
        while let Some(child) = &mut self.child {
            match child.try_wait()? {
                Some(status) if status.success() => self.child = None,
                Some(status) => {
                    return Err(format!("the second process ended with {status}").into());
                }
                None if start.elapsed() > LONG => {
                    return Err("the second process did not end".into());
                }
                None => thread::sleep(Duration::from_millis(2)),
            }
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.kill();
    }
}
