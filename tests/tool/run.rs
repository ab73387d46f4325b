//! Programs that stay on loopback, and are ended if they hang.

use std::{
    io::{BufRead, BufReader, Read},
    net::TcpListener,
    process::{Child, ChildStderr, Command, Stdio},
};

pub const OFI: &str = env!("CARGO_BIN_EXE_ofi");

pub struct Running {
    child: Child,
    errors: BufReader<ChildStderr>,
    description: String,
}

/// Starts `command`, with the words of `arguments` after its own.
pub fn start(command: &Command, arguments: &str) -> Running {
    let mut limited = Command::new("timeout");
    limited
        .args(["--kill-after=2", "100"])
        .arg(command.get_program())
        .args(command.get_args());
    limited
        .args(arguments.split_whitespace())
        .env("IPATH_NO_BACKTRACE", "1");
    limited.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    limited.envs(
        ["TCP", "SOCKETS", "UDP", "NET"].map(|provider| (format!("FI_{provider}_IFACE"), "lo")),
    );
    let mut child = limited
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    Running {
        errors: BufReader::new(child.stderr.take().unwrap()),
        child,
        description: format!("{limited:?}"),
    }
}

pub fn ofi(arguments: &str) -> Running {
    start(&Command::new(OFI), arguments)
}

/// A ping-pong server that listens on loopback, and its port.
pub fn server(options: &str) -> (Running, u16) {
    let mut server = ofi(&format!("pingpong -s 127.0.0.1 -B 0 {options}"));
    let mut line = String::new();
    server.errors.read_line(&mut line).unwrap();
    let port = line
        .trim()
        .strip_prefix("waiting for a client on 127.0.0.1:")
        .unwrap_or_else(|| panic!("{line}"));
    (server, port.parse().unwrap())
}

pub fn client(port: u16, options: &str) -> Running {
    ofi(&format!(
        "pingpong -s 127.0.0.1 -P {port} {options} 127.0.0.1"
    ))
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

impl Running {
    pub fn next_line(&mut self) -> String {
        #[expect(
            clippy::unbuffered_bytes,
            reason = "what follows the line must stay in the pipe"
        )]
        let bytes = self
            .child
            .stdout
            .as_mut()
            .unwrap()
            .bytes()
            .map(Result::unwrap);
        bytes
            .take_while(|&byte| byte != b'\n')
            .map(char::from)
            .collect()
    }

    /// What it printed.
    #[track_caller]
    pub fn succeeds(mut self) -> String {
        let (code, output, errors) = self.finish();
        assert_eq!(code, Some(0), "{}\n{output}{errors}", self.description);
        output
    }

    /// What it said about it. A panic or a signal does not count.
    #[track_caller]
    pub fn fails(mut self) -> String {
        let (code, output, errors) = self.finish();
        assert!(
            matches!(code, Some(1 | 2)),
            "{code:?} from {}\n{output}{errors}",
            self.description
        );
        errors
    }

    /// Its exit code, output and errors.
    pub fn finish(&mut self) -> (Option<i32>, String, String) {
        let mut output = String::new();
        let mut errors = String::new();
        self.child
            .stdout
            .take()
            .unwrap()
            .read_to_string(&mut output)
            .unwrap();
        self.errors.read_to_string(&mut errors).unwrap();
        (self.child.wait().unwrap().code(), output, errors)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // `timeout` passes this signal on.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = Command::new("sh")
                .args(["-c", &format!("kill {}", self.child.id())])
                .status();
            let _ = self.child.wait();
        }
    }
}
