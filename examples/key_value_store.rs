//! A key-value store whose server runs no code of its own: clients read, write and lock its table
//! from afar.
//!
//! `cargo run --example key_value_store [PROVIDER]`
#![forbid(unsafe_code)]

use libfabric::{
    Access, Address, Caps, Domain, Endpoint, Error, ErrorKind, Hints, Info, Memory, MemoryRegion,
    Peer, RemoteRegion, Result, atomic,
};
use std::{
    ops::Range,
    thread,
    time::{Duration, Instant},
};

const BUCKETS: usize = 16;
// The words of a bucket. A key of 0 marks a free one; the version is odd while a client writes the
// value.
const KEY: Range<usize> = 0..1;
const VERSION: Range<usize> = 1..2;
const VALUE: Range<usize> = 2..6;
const WORDS: usize = VALUE.end;
const PATIENCE: Duration = Duration::from_secs(30);

type Value = [u64; VALUE.end - VALUE.start];

struct Client {
    endpoint: Endpoint,
    server: Peer,
    table: RemoteRegion<u64>,
}

impl Client {
    fn connect(info: &Info, address: &[u8], ticket: &[u8]) -> Result<Self> {
        let endpoint = Endpoint::open(&Domain::open(info)?)?;
        let server = endpoint.insert(&Address::from_bytes(address)?)?;
        Ok(Self {
            endpoint,
            server,
            table: RemoteRegion::from_bytes(ticket)?,
        })
    }

    fn load(&self, word: &RemoteRegion<u64>) -> Result<u64> {
        Ok(self
            .endpoint
            .fetch_atomic(self.server, atomic::Read, vec![0], word)
            .wait()?[0])
    }

    /// Gives what the word held.
    fn swap_if(&self, word: &RemoteRegion<u64>, expected: u64, new: u64) -> Result<u64> {
        Ok(self
            .endpoint
            .compare_atomic(self.server, atomic::IfEqual, &[expected], vec![new], word)
            .wait()?[0])
    }

    /// The buckets in which `key` may be, in order.
    fn probe(&self, key: u64) -> impl Iterator<Item = Result<RemoteRegion<u64>>> {
        let home = key as usize % BUCKETS;
        (home..home + BUCKETS)
            .map(|place| self.table.slice(place % BUCKETS * WORDS..)?.slice(..WORDS))
    }

    /// The value, with the version under which it was whole.
    fn snapshot(&self, bucket: &RemoteRegion<u64>) -> Result<(u64, Value)> {
        let version = bucket.slice(VERSION)?;
        let mut value = Value::default();
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let before = self.load(&version)?;
            self.endpoint
                .read(self.server, &mut value, &bucket.slice(VALUE)?)
                .wait()?;
            if before % 2 == 0 && self.load(&version)? == before {
                return Ok((before, value));
            }
        }
        Err(Error::new(ErrorKind::TimedOut, "a bucket stays locked"))
    }

    fn get(&self, key: u64) -> Result<Option<Value>> {
        for bucket in self.probe(key) {
            let bucket = bucket?;
            match self.load(&bucket.slice(KEY)?)? {
                0 => break,
                found if found == key => return Ok(Some(self.snapshot(&bucket)?.1)),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Replaces the value, which begins as zeros, by what `change` makes of it.
    fn update(&self, key: u64, change: impl Fn(Value) -> Value) -> Result<()> {
        let bucket = self.claim(key)?;
        // A try fails only if another client's has succeeded.
        loop {
            let (version, value) = self.snapshot(&bucket)?;
            if self.swap_if(&bucket.slice(VERSION)?, version, version + 1)? == version {
                self.endpoint
                    .write(self.server, &change(value), &bucket.slice(VALUE)?)
                    .delivered()
                    .wait()?;
                return self
                    .swap_if(&bucket.slice(VERSION)?, version + 1, version + 2)
                    .map(drop);
            }
        }
    }

    fn claim(&self, key: u64) -> Result<RemoteRegion<u64>> {
        for bucket in self.probe(key) {
            let bucket = bucket?;
            if [0, key].contains(&self.swap_if(&bucket.slice(KEY)?, 0, key)?) {
                return Ok(bucket);
            }
        }
        Err(Error::new(ErrorKind::Exhausted, "the table is full"))
    }
}

pub(crate) fn run(provider: &str) -> Result<()> {
    const CLIENTS: u64 = 2;
    const ROUNDS: u64 = 3;
    // Two of them want the same bucket.
    const KEYS: [u64; 3] = [1, 17, 5];

    let info = Hints::rdm()
        .provider(provider)
        .caps(Caps::RMA | Caps::ATOMIC)
        .loopback()
        .first()?;
    let server = Endpoint::open(&Domain::open(&info)?)?;
    let memory = Memory::<u64>::zeroed(BUCKETS * WORDS)?;
    let table = MemoryRegion::new(&server, &memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let _serving = server.domain().progress_thread()?;

    // These bytes are all that a client needs.
    let address = server.address()?.to_bytes();
    let ticket = table.remote().to_bytes();
    let count_up = || {
        let client = Client::connect(&info, &address, &ticket)?;
        (0..ROUNDS)
            .flat_map(|_| KEYS)
            .try_for_each(|key| client.update(key, |value| value.map(|word| word + key)))
    };
    thread::scope(|threads| {
        let clients: Vec<_> = (0..CLIENTS).map(|_| threads.spawn(count_up)).collect();
        clients
            .into_iter()
            .try_for_each(|client| client.join().expect("a client does not panic"))
    })?;

    let reader = Client::connect(&info, &address, &ticket)?;
    for key in KEYS {
        assert_eq!(reader.get(key)?, Some([CLIENTS * ROUNDS * key; 4]));
    }
    assert_eq!(reader.get(33)?, None);
    println!(
        "{CLIENTS} clients made {} updates, and none was lost",
        CLIENTS * ROUNDS * KEYS.len() as u64
    );
    Ok(())
}

fn main() -> Result<()> {
    run(std::env::args().nth(1).as_deref().unwrap_or("tcp"))
}
