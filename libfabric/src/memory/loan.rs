//! Lending a buffer to a peer. docs/safety.md has the argument that this is sound.
#![allow(unsafe_code)]

use super::{
    Access, RecvBuffer, Registrar, RemoteRegion, Segments,
    device::Extent,
    registration::{Exposure, Registration},
};
use crate::{
    error::{Error, Failed, Result},
    ffi::fid::Kept,
    os::{
        pages::{Mapping, copy_shared, move_pages, page_size},
        process::{PerProcess, Process},
    },
    sync::{Shared, Threading},
};
use parking_lot::Mutex;
use std::{
    fmt,
    marker::PhantomData,
    mem::MaybeUninit,
    ops::Range,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
};

/// Fewer bytes are copied in less time than their pages are moved.
const LEAST_MOVED: usize = 128 << 10;

/// Addresses that loans have had. They are never unmapped, and hold nothing but later loans.
static SPARE: PerProcess<Mutex<Vec<Arc<Mapping>>>> = PerProcess::new();

/// A buffer that a peer may write or read for the time being, and that then comes back as it was
/// given: a plain slice, with the peer's data in place.
///
/// Its pages are moved to addresses of their own, and back; below 128 KiB, copying is faster and is
/// done instead. Once it is back, no peer can reach it, whatever that peer has under way.
///
/// ```
/// use libfabric::{Access, Caps, Domain, Endpoint, Hints, Loan};
/// use std::time::Duration;
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?)?;
/// let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// let to_b = a.insert(&b.address()?)?;
///
/// let loan = Loan::new(&b, vec![0.0f32; 1 << 20], Access::REMOTE_WRITE)?;
/// a.write(to_b, vec![1.5; 1 << 20], &loan.remote()).data(7).wait()?;
/// b.receive_queue().wait_immediates(7, 1, Duration::from_secs(10))?;
/// assert!(loan.end().iter().all(|&value| value == 1.5));
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Loan<B, M: Threading = Shared> {
    /// `None` once the bytes are back, and then `buffer` has been taken.
    lent: Option<(Registration, Place)>,
    /// Not a `B`, which could claim that its bytes are in place.
    buffer: MaybeUninit<B>,
    mode: PhantomData<M>,
}

/// Where a buffer's bytes are while it is lent.
struct Place {
    home: *mut u8,
    /// As far into a page as `home` is.
    away: *mut u8,
    len: usize,
    /// The offsets of the pages that were moved. The rest was copied.
    moved: Range<usize>,
    mapping: Arc<Mapping>,
    process: Process,
}

// SAFETY: it stands for the buffer, whose own type says which threads may have it.
unsafe impl Send for Place {}
// SAFETY: a shared reference reads no bytes.
unsafe impl Sync for Place {}

impl Place {
    /// # Safety
    /// The bytes are host memory that nothing else uses until `restore`.
    unsafe fn take(home: *mut u8, len: usize) -> Result<Self> {
        let page = page_size();
        let skew = home.addr() % page;
        let room = (skew + len).next_power_of_two().max(page);
        let spare = {
            let mut spare = SPARE.get()?.lock();
            let place = spare.iter().rposition(|mapping| mapping.len() == room);
            place.map(|place| spare.swap_remove(place))
        };
        let mapping = spare.map_or_else(|| Mapping::unreserved(room).map(Arc::new), Ok)?;
        let away = mapping.start().wrapping_add(skew);
        let first = home.align_offset(page).min(len);
        let whole = first..first + (len - first) / page * page;
        let process = Process::current()?;
        // SAFETY: the caller's contract, and the mapping has room.
        unsafe {
            let is_moved = whole.len() >= LEAST_MOVED && {
                // Pages that were never touched would not join their neighbours again.
                home.add(first).write_volatile(home.add(first).read());
                move_pages(home.add(first), away.add(first), whole.len())
            };
            let moved = if is_moved { whole } else { 0..0 };
            copy_around(home, away, len, &moved);
            Ok(Self {
                home,
                away,
                len,
                moved,
                mapping,
                process,
            })
        }
    }

    /// `may_move` says that no device reaches the pages any more.
    fn restore(&self, may_move: bool) {
        // A child of `fork` may lack registered pages.
        if !self.process.is_current() {
            return;
        }
        fence(Ordering::Acquire);
        let Self {
            home,
            away,
            len,
            ref moved,
            ..
        } = *self;
        // SAFETY: `take`'s contract. What still has the address `away` finds fresh pages there.
        unsafe {
            let is_moved = may_move
                && !moved.is_empty()
                && move_pages(away.add(moved.start), home.add(moved.start), moved.len());
            copy_around(away, home, len, if is_moved { moved } else { &(0..0) });
        }
    }
}

/// # Safety
/// Both have `len` bytes of host memory, and `gap` is among them.
unsafe fn copy_around(from: *const u8, to: *mut u8, len: usize, gap: &Range<usize>) {
    // SAFETY: the caller's contract.
    unsafe {
        copy_shared(from, to, gap.start);
        copy_shared(from.add(gap.end), to.add(gap.end), len - gap.end);
    }
}

impl<B: RecvBuffer<M> + AsMut<[B::Item]> + 'static, M: Threading> Loan<B, M> {
    /// Lends `buffer`, such as a `Vec` or a [`PoolBuffer`](super::PoolBuffer), to whoever is given
    /// its [ticket](Self::remote). It costs a registration. A failure hands it back.
    pub fn new(on: &impl Registrar<M>, buffer: B, access: Access) -> Result<Self, Failed<B>> {
        let mut buffer = MaybeUninit::new(buffer);
        let mut segments = Segments::<M>::new();
        // SAFETY: it is initialised, and its bytes stay valid and unused until it is taken.
        let lent = unsafe {
            buffer.assume_init_mut().segments_mut(&mut segments);
            lend(on, &segments, access)
        };
        match lent {
            Ok(lent) => Ok(Self {
                lent: Some(lent),
                buffer,
                mode: PhantomData,
            }),
            // SAFETY: it is initialised, and its bytes are in place.
            Err(error) => Err(Failed::new(error, Some(unsafe { buffer.assume_init() }))),
        }
    }

    /// The ticket with which a peer reaches the buffer.
    pub fn remote(&self) -> RemoteRegion<B::Item> {
        let (registration, place) = self.lent.as_ref().expect("only its end takes that");
        RemoteRegion::issue(
            registration.remote_base,
            registration.key,
            Extent::host(place.away, place.len),
            registration.access,
        )
    }

    /// Takes the buffer back once the peer's transfers are over, as its immediate data or a message
    /// has said. Its addresses then serve other loans, which a transfer that is still under way
    /// could spoil.
    pub fn end(mut self) -> B {
        self.take_back(true).expect("only its end takes it")
    }

    /// Takes the buffer back at any moment, as after a timeout, with whatever has arrived. Its
    /// addresses are kept unused like those of a dropped [`MemoryRegion`](super::MemoryRegion).
    /// Dropping a loan recalls it.
    pub fn recall(mut self) -> B {
        self.take_back(false).expect("only its end takes it")
    }
}

/// # Safety
/// As `Place::take`, for the buffer of `segments`.
unsafe fn lend<M: Threading>(
    on: &impl Registrar<M>,
    segments: &Segments<M>,
    access: Access,
) -> Result<(Registration, Place)> {
    let first = segments.first;
    // SAFETY: the caller's contract.
    if segments.count() > 1 || unsafe { first.registration() }.is_some_and(|own| own.is_on_device) {
        return Err(Error::invalid("only one piece of host memory can be lent"));
    }
    // SAFETY: the caller's contract.
    let place = unsafe { Place::take(first.start, first.len) }?;
    let owner: Kept = place.mapping.clone();
    let exposure = Exposure {
        access,
        owner: Some(&owner),
        ..Exposure::default()
    };
    // SAFETY: the registration keeps the mapping, whose addresses stay valid whatever is moved.
    match unsafe { Registration::new(on.site(), Extent::host(place.away, place.len), exposure) } {
        Ok(registration) => Ok((registration, place)),
        Err(error) => {
            place.restore(true);
            Err(error)
        }
    }
}

impl<B, M: Threading> Loan<B, M> {
    fn take_back(&mut self, is_quiet: bool) -> Option<B> {
        let (registration, place) = self.lent.take()?;
        let is_closed = registration.end(is_quiet);
        place.restore(is_closed);
        if place.process.is_current() {
            match SPARE.get() {
                Ok(spare) if is_quiet && is_closed => spare.lock().push(place.mapping),
                _ => place.mapping.vacate(),
            }
        }
        // SAFETY: it is initialised, its bytes are in place, and with `lent` gone this runs once.
        Some(unsafe { self.buffer.assume_init_read() })
    }
}

impl<B, M: Threading> Drop for Loan<B, M> {
    fn drop(&mut self) {
        self.take_back(false);
    }
}

impl<B, M: Threading> fmt::Debug for Loan<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.lent.as_ref().map_or(0, |(_, place)| place.len);
        f.debug_struct("Loan").field("byte_len", &len).finish()
    }
}
