//! `ofi pingpong`: round trips between two processes, with the flags and protocol of `fi_pingpong`.

mod channel;
mod control;
mod rally;
mod wire;

use crate::{
    Outcome,
    child::{Child, GLANCE},
    options::{Network, check_fits, ip_address},
    size,
};
use channel::Channel;
use control::Control;
use libfabric::{AddressFormat, Caps, EndpointType, ErrorKind, Hints, Info};
use rally::Rally;
use std::{
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

const DEFAULT_PORT: u16 = 47592;
/// Tells the second process of `--loopback` the port of the first.
const FIRST_PROCESS_PORT: &str = "OFI_PINGPONG_FIRST_PROCESS_PORT";

#[derive(clap::Args)]
pub struct Arguments {
    /// The server's host name or IP address, perhaps with its port; without it, be the server
    server: Option<String>,
    #[command(flatten)]
    network: Network,
    /// The type of endpoint: dgram, rdm or msg [default: dgram, or rdm if the provider has none]
    #[arg(short, long, value_name = "TYPE")]
    endpoint: Option<EndpointType>,
    /// The kind of message
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Mode::Msg)]
    mode: Mode,
    /// One size, such as 4096 or 64k, or "all" [default: six, from 64 to 1m]
    #[arg(short = 'S', long, value_parser = Sizes::parse)]
    size: Option<Sizes>,
    /// Round trips for each size
    #[arg(short = 'I', long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    iterations: u32,
    /// Check every byte received; the other end needs this too
    #[arg(short, long)]
    check: bool,
    /// This end's control port; 0 is any [default: 47592 for a server, any for a client]
    #[arg(short = 'B', long, value_name = "PORT")]
    source_port: Option<u16>,
    /// The server's control port [default: 47592]
    #[arg(short = 'P', long)]
    port: Option<u16>,
    /// This end's IP address, for the control connection and for providers that use IP
    #[arg(short, long, value_name = "ADDRESS", value_parser = ip_address)]
    source: Option<IpAddr>,
    /// Use IPv6 for the control connection
    #[arg(short = '6', long)]
    ipv6: bool,
    /// Say which provider and interface are in use
    #[arg(short, long)]
    verbose: bool,
    /// Start the other end too, and stay on this host
    #[arg(long, conflicts_with_all = ["server", "source", "source_port", "port"])]
    loopback: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    Msg,
    Tagged,
}

#[derive(Clone, Copy)]
enum Sizes {
    One(usize),
    All,
}

impl Sizes {
    fn parse(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("all") {
            Ok(Self::All)
        } else {
            size::parse(text).map(Self::One)
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Client,
    Server,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let hints = arguments.hints()?;
    let first_process = std::env::var(FIRST_PROCESS_PORT)
        .ok()
        .filter(|_| arguments.loopback);
    let server = match (&arguments.server, first_process) {
        (Some(host), _) => Some(arguments.resolve(host)?),
        (None, Some(port)) => Some((arguments.local_ip(), port.parse()?).into()),
        (None, None) => None,
    };
    let timeout = arguments.network.timeout;
    if let Some(server) = server {
        let any = if server.is_ipv6() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        let from = (
            arguments.source.unwrap_or(any),
            arguments.source_port.unwrap_or(0),
        );
        return arguments.play(
            hints,
            Role::Client,
            Control::connect(from.into(), server, timeout)?,
        );
    }

    let port = if arguments.loopback {
        0
    } else {
        arguments.source_port.unwrap_or(DEFAULT_PORT)
    };
    let at = SocketAddr::from((arguments.local_ip(), port));
    let listener =
        TcpListener::bind(at).map_err(|error| format!("cannot listen on {at}: {error}"))?;
    let at = listener.local_addr()?;
    if arguments.loopback {
        let mut client = Child::start(|ofi| {
            ofi.env(FIRST_PROCESS_PORT, at.port().to_string())
                .stdout(Stdio::null())
        })?;
        arguments.play(
            hints,
            Role::Server,
            accept_from(&mut client, listener, timeout)?,
        )?;
        return client.finish(timeout);
    }
    eprintln!("waiting for a client on {at}");
    let (stream, _) = listener.accept()?;
    drop(listener);
    arguments.play(hints, Role::Server, Control::new(stream, timeout)?)
}

fn accept_from(client: &mut Child, listener: TcpListener, timeout: Duration) -> Outcome<Control> {
    listener.set_nonblocking(true)?;
    let start = Instant::now();
    while !client.has_succeeded()? && start.elapsed() < timeout {
        match listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(GLANCE),
            accepted => return Control::new(accepted?.0, timeout),
        }
    }
    Err("the second process did not connect".into())
}

impl Arguments {
    /// Hints that are known to match, so that a mistake shows before anyone waits for it.
    fn hints(&self) -> Outcome<Hints> {
        let caps = match self.mode {
            Mode::Msg => Caps::MSG,
            Mode::Tagged => Caps::TAGGED,
        };
        let mut hints = self.network.choice.narrow(Hints::new().caps(caps));
        if self.local_ip().is_loopback() {
            hints = hints.loopback();
        }
        let mut info = hints
            .clone()
            .endpoint_type(self.endpoint.unwrap_or(EndpointType::Dgram))
            .first();
        if self.endpoint.is_none()
            && info
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::NoMatch)
        {
            info = hints.clone().endpoint_type(EndpointType::Rdm).first();
        }
        let info = info?;
        self.sizes(&info)?;
        // Other providers would take the address for a name.
        if let Some(source) = self.source.filter(|_| {
            info.source()
                .is_some_and(|own| own.socket_address().is_some())
        }) {
            let format = if source.is_ipv6() {
                AddressFormat::SOCKADDR_IN6
            } else {
                AddressFormat::SOCKADDR_IN
            };
            hints = hints.address_format(format).source(&source.to_string(), "");
        }
        Ok(hints.endpoint_type(info.endpoint_type()))
    }

    fn local_ip(&self) -> IpAddr {
        self.source.unwrap_or(match (self.loopback, self.ipv6) {
            (true, false) => Ipv4Addr::LOCALHOST.into(),
            (true, true) => Ipv6Addr::LOCALHOST.into(),
            (false, false) => Ipv4Addr::UNSPECIFIED.into(),
            (false, true) => Ipv6Addr::UNSPECIFIED.into(),
        })
    }

    fn resolve(&self, host: &str) -> Outcome<SocketAddr> {
        let host = host.trim();
        let port = self.port.unwrap_or(DEFAULT_PORT);
        if let Ok(ip) = ip_address(host) {
            return Ok((ip, port).into());
        }
        let found = if host.contains(':') && !host.contains('%') {
            host.to_socket_addrs()
        } else {
            (host, port).to_socket_addrs()
        };
        let found = found.map_err(|error| format!("cannot find {host:?}: {error}"))?;
        let best = found.min_by_key(|address| address.is_ipv6() != self.local_ip().is_ipv6());
        let best = best.ok_or_else(|| format!("{host:?} has no address"))?;
        if self.port.is_some_and(|port| port != best.port()) {
            return Err(format!("{host:?} has another port than --port {port}").into());
        }
        Ok(best)
    }

    /// The C program's sizes: the protocol does not carry them, so each end must arrive at the same
    /// list.
    fn sizes(&self, info: &Info) -> Outcome<Vec<usize>> {
        let mut sizes = match self.size {
            Some(Sizes::One(len)) => check_fits(len, info).map(|()| vec![len])?,
            Some(Sizes::All) => [0, 1]
                .into_iter()
                .chain((0..22).flat_map(|shift| [2 << shift, 3 << shift]))
                .collect(),
            None => vec![64, 256, 1 << 10, 4 << 10, 64 << 10, 1 << 20],
        };
        sizes.retain(|&len| len <= info.max_message_size());
        Ok(sizes)
    }

    fn play(&self, hints: Hints, role: Role, mut control: Control) -> Outcome {
        let channel = Channel::open(hints, role, &mut control)?;
        if self.verbose {
            eprintln!("using {}", channel.info());
        }
        let sizes = self.sizes(channel.info())?;
        let mut rally = Rally::new(
            channel,
            control,
            role,
            sizes.last().copied().unwrap_or(0),
            self.check,
        )?;
        print_row(
            [
                "bytes",
                "#sent",
                "#ack",
                "total",
                "time",
                "MB/sec",
                "usec/xfer",
                "Mxfers/sec",
            ]
            .map(String::from),
        )?;
        for len in sizes {
            let count = self.iterations;
            let seconds = rally.time(len, self.iterations)?.as_secs_f64();
            let transfers = 2 * count as usize;
            let micros = seconds * 1e6;
            print_row([
                brief(len),
                count.to_string(),
                format!("={count}"),
                brief(len * transfers),
                format!("{seconds:.2}s"),
                format!("{:.2}", (len * transfers) as f64 / micros),
                format!("{:.2}", micros / transfers as f64),
                format!("{:.2}", transfers as f64 / micros),
            ])?;
        }
        rally.end()
    }
}

/// The C program's columns, for scripts that read them.
fn print_row(
    [len, sent, acked, total, time, bandwidth, latency, rate]: [String; 8],
) -> io::Result<()> {
    writeln!(
        io::stdout(),
        "{len:7} {sent:7} {acked:8} {total:7} {time:>8} {bandwidth:>10} {latency:>11} {rate:>11}"
    )
}

/// `1.5k` or `97k`, rounded down.
fn brief(bytes: usize) -> String {
    let unit = [(30, "g"), (20, "m"), (10, "k")]
        .into_iter()
        .find(|(shift, _)| bytes >> shift > 0);
    let (shift, letter) = unit.unwrap_or((0, ""));
    match (bytes >> shift, (bytes % (1 << shift) * 10) >> shift) {
        (whole @ ..10, tenths @ 1..) => format!("{whole}.{tenths}{letter}"),
        (whole, _) => format!("{whole}{letter}"),
    }
}
