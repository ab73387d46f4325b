//! Runs a test's ranks: each is this binary again, running the same test, in which [`ranks`] takes
//! the rank's part.

use libfabric::Result;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

const FOLDER: &str = "JOB_TEST_FOLDER";
const REPORTS: &str = "JOB_TEST_REPORTS";
const LIMIT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Launcher {
    Mpich,
    OpenMpi,
    Variables,
}

pub const LAUNCHERS: [Launcher; 3] = [Launcher::Mpich, Launcher::OpenMpi, Launcher::Variables];

/// In a rank, runs `body`, reports its result and exits. In the test itself, does nothing.
pub fn ranks(body: impl FnOnce() -> Result<String>) {
    let Some(folder) = env::var_os(FOLDER).map(PathBuf::from) else {
        return;
    };
    let report = body().unwrap_or_else(|error| format!("{error:?}"));
    let draft = folder.join(process::id().to_string());
    fs::write(&draft, report).unwrap();
    fs::rename(&draft, draft.with_extension("report")).unwrap();
    // A launcher may end the whole job when one rank exits, so none does before all have reported.
    await_reports();
    process::exit(0);
}

/// In a rank, waits until the test has all the reports that it expects.
pub fn await_reports() {
    let folder = env::var(FOLDER).unwrap();
    let expected = env::var(REPORTS).unwrap().parse().unwrap();
    eventually("every report", || {
        report_files(folder.as_ref()).count() >= expected
    });
}

/// In a rank, its number, even before it joins.
pub fn launched_rank() -> usize {
    ["PMI_RANK", "PMIX_RANK", "RANK"]
        .iter()
        .find_map(|name| env::var(name).ok())
        .unwrap()
        .parse()
        .unwrap()
}

pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < LIMIT, "still waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

fn report_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths.filter(|path| {
        path.extension()
            .is_some_and(|extension| extension == "report")
    })
}

/// One job's processes, which end when it is dropped.
pub struct Run {
    /// For `MASTER_ADDR` and `MASTER_PORT`: a loopback address that only this test process uses.
    pub master: SocketAddr,
    folder: PathBuf,
    reports: usize,
    children: Vec<Child>,
}

impl Run {
    pub fn expecting(reports: usize) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(21000);
        let host = Ipv4Addr::from_bits(127 << 24 | 1 << 23 | process::id());
        let is_free = |port| TcpListener::bind((host, port)).is_ok();
        let mut ports = (0..500).map(|_| NEXT_PORT.fetch_add(1, Ordering::Relaxed));
        let port = ports
            .find(|&port| is_free(port) && is_free(port + 1000))
            .unwrap();
        let folder = env::temp_dir().join(format!("ofi-job-{}-{port}", process::id()));
        fs::create_dir(&folder).unwrap();
        Self {
            master: (host, port).into(),
            folder,
            reports,
            children: Vec::new(),
        }
    }

    pub fn launch(mut self, launcher: Launcher, size: usize) -> Self {
        let mut command = match launcher {
            Launcher::Mpich => support::mpiexec(size),
            Launcher::OpenMpi => support::mpirun(size),
            Launcher::Variables => {
                for rank in 0..size {
                    self.start_rank(rank, size, &[]);
                }
                return self;
            }
        };
        command.arg(env::current_exe().unwrap());
        self.spawn(command, &[], Stdio::null());
        self
    }

    pub fn start_rank(&mut self, rank: usize, size: usize, extra: &[(&str, &str)]) {
        let values = [
            rank.to_string(),
            size.to_string(),
            self.master.ip().to_string(),
            self.master.port().to_string(),
        ];
        let names = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"];
        let variables = names
            .into_iter()
            .zip(values.iter().map(String::as_str))
            .chain(extra.iter().copied());
        self.start(&variables.collect::<Vec<_>>(), Stdio::null());
    }

    pub fn start(&mut self, variables: &[(&str, &str)], input: Stdio) {
        self.spawn(Command::new(env::current_exe().unwrap()), variables, input);
    }

    fn spawn(&mut self, mut command: Command, variables: &[(&str, &str)], input: Stdio) {
        let test = thread::current().name().unwrap().to_owned();
        let log = fs::File::options()
            .create(true)
            .append(true)
            .open(self.folder.join("log"))
            .unwrap();
        let inherited = [
            "ASAN_OPTIONS",
            "PATH",
            "HOME",
            "LD_LIBRARY_PATH",
            "LD_PRELOAD",
            "TEST_PROVIDERS",
            "TEST_VERBS_ADDRESS",
            "FI_PROVIDER_PATH",
        ];
        let of_simulator = ["EFA_SIM_DIR", "SYSFS_PATH"];
        let inherited = inherited.iter().chain(&of_simulator);
        command
            .env_clear()
            .envs(inherited.filter_map(|name| Some((name, env::var_os(name)?))));
        command
            .env("IPATH_NO_BACKTRACE", "1")
            .env("TMPDIR", &self.folder)
            .envs(variables.iter().copied());
        command
            .env(FOLDER, &self.folder)
            .env(REPORTS, self.reports.to_string());
        command
            .args(["--exact", &test, "--nocapture"])
            .stdin(input)
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}; run `scripts/install tests`"));
        self.children.push(child);
    }

    /// Waits for every process, and returns the sorted reports and whether all exited with success.
    pub fn finish(mut self) -> (Vec<String>, bool) {
        eventually("the job", || {
            self.children
                .iter_mut()
                .all(|child| child.try_wait().unwrap().is_some())
        });
        let mut reports: Vec<_> = report_files(&self.folder)
            .map(|path| fs::read_to_string(path).unwrap())
            .collect();
        reports.sort();
        assert_eq!(reports.len(), self.reports, "{reports:?}");
        (
            reports,
            self.children
                .iter_mut()
                .all(|child| child.wait().unwrap().success()),
        )
    }

    pub fn reports(self) -> Vec<String> {
        self.finish().0
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
        // The test harness shows this only if the test fails.
        print!(
            "{}",
            fs::read_to_string(self.folder.join("log")).unwrap_or_default()
        );
        let _ = fs::remove_dir_all(&self.folder);
    }
}
