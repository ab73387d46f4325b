//! Making a buffer into memory that the provider accepts: registering it for one operation, or
//! copying it through the port's own memory.
#![allow(unsafe_code)]

use super::{
    inner::PortInner,
    side::Side,
    spec::{Shape, Spec},
};
use crate::{
    discovery::EndpointType,
    engine::slot::{Block, Extra},
    error::{Error, Result},
    ffi::request::{Verb, section},
    memory::{
        Access, Segments,
        registration::{Exposure, Extent, Registration},
    },
    os::pages::{Mapping, copy_shared},
    sync::Threading,
};
use libc::iovec;
use libfabric_sys as sys;
use std::{ffi::c_void, ptr, sync::Arc};

/// Blocks are mapped, and registered, this many bytes at a time.
const CHUNK: usize = 256 << 10;
/// Up to here, copying costs less than registering.
const LONGEST_COPY: usize = Block::SIZES[Block::SIZES.len() - 1];

/// Each receive that may have to be cancelled holds a block of this size.
const LANDING: usize = Block::SIZES[1];

/// Memory, ready for the provider.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) descriptor: *mut c_void,
}

impl<M: Threading> PortInner<M> {
    /// The first piece and the others. What must live as long as the operation goes into `extra`.
    ///
    /// # Safety
    /// As `start`.
    pub(super) unsafe fn pieces(
        &self,
        spec: &Spec,
        shape: Option<&Shape<'_>>,
        segments: &Segments<M>,
        is_on_device: bool,
        extra: &mut Option<Box<Extra>>,
    ) -> Result<(Piece, Vec<Piece>)> {
        let verb = spec.verb;
        let count = segments.count();
        let must_register = self.limits.needs_registration
            && !spec.has(sys::FI_INJECT)
            && (count > 1 || !self.is_left_to_provider(spec, segments.first.len));
        // SAFETY: the caller's contract.
        let is_unregistered = must_register
            && segments
                .iter()
                .any(|each| unsafe { each.registration() }.is_none());
        let must_copy = self.limits.of_verb(verb).prefix > 0
            || matches!(verb, Verb::FetchAtomic | Verb::CompareAtomic)
            || (count > 1 && (verb.is_atomic() || spec.has(sys::FI_INJECT)));
        let leaves_no_room_for_sink =
            verb.is_receive() && self.sink.iov_len > 0 && count == self.limits.of_verb(verb).pieces;
        let is_worth_copying = is_unregistered
            && segments.byte_len() <= LONGEST_COPY
            && !matches!(shape, Some(Shape::Pages { .. }));
        if must_copy && is_on_device {
            return Err(Error::unsupported(
                "this operation would have the host copy an accelerator's memory",
            ));
        }
        let lands = self.lands(verb, segments.byte_len())
            || (verb.is_receive() && count > 1 && self.info.cannot_cancel());
        let needs_spare_byte = self.needs_spare_byte(verb, segments.byte_len());
        if must_copy
            || (!is_on_device
                && (lands || needs_spare_byte || leaves_no_room_for_sink || is_worth_copying))
        {
            // SAFETY: the caller's contract, and no segment is on a device.
            return Ok((
                unsafe { self.copy_through(spec, shape, segments, extra) }?,
                Vec::new(),
            ));
        }

        let mut pieces = segments.iter().map(|segment| {
            // SAFETY: the caller's contract.
            let descriptor = match unsafe { segment.registration() } {
                Some(registration) => registration.descriptor,
                None if must_register => {
                    // SAFETY: the buffer outlives `extra`'s registrations.
                    unsafe {
                        self.register(
                            segment.start,
                            segment.len,
                            !verb.fills(),
                            extra.get_or_insert_default(),
                        )
                    }?
                }
                None => ptr::null_mut(),
            };
            Ok(Piece {
                start: segment.start,
                len: segment.len,
                descriptor,
            })
        });
        let first: Result<Piece> = pieces.next().expect("there is always a first segment");
        match first.and_then(|first| Ok((first, pieces.collect::<Result<_>>()?))) {
            // Some providers cannot register pages that are read-only, such as a constant's.
            Err(error) if error.code() == Some(libc::EFAULT) && !verb.fills() && !is_on_device => {
                drop(extra.take());
                // SAFETY: the caller's contract, and no segment is on a device.
                Ok((
                    unsafe { self.copy_through(spec, shape, segments, extra) }?,
                    Vec::new(),
                ))
            }
            result => result,
        }
    }

    /// Whether a message is better off unregistered, where buffers must otherwise be.
    fn is_left_to_provider(&self, spec: &Spec, len: usize) -> bool {
        let below = self.info.quirks().copies_messages_below;
        let is_copied = match spec.verb.is_receive() {
            true => below > 0 && len > LANDING,
            false => len < below && len > LONGEST_COPY,
        };
        is_copied && !spec.is_remote() && self.info.endpoint_type() == EndpointType::Rdm
    }

    /// Whether this is a receive that goes through a block so that it can be cancelled; see
    /// `engine::landing`.
    fn lands(&self, verb: Verb, len: usize) -> bool {
        let limits = self.limits.of_verb(verb);
        verb.is_receive()
            && self.info.cannot_cancel()
            && limits.prefix + len.min(limits.longest) <= LANDING
    }

    /// Whether this is a receive with no room and no sink. rxm would read nothing of a long
    /// message, and then wait for that read to end (`rxm_rndv_xfer`). Test:
    /// `rxm::a_long_message_is_truncated_where_buffers_must_be_registered`.
    pub(super) fn needs_spare_byte(&self, verb: Verb, len: usize) -> bool {
        let has_no_room = verb.is_receive() && len == 0 && self.sink.iov_len == 0;
        has_no_room && self.info.quirks().mishandles_truncation && !self.info.cannot_cancel()
    }

    /// Where a delivered atomic would do harm, makes it one that fetches, and says so. Its results
    /// are not wanted.
    pub(super) fn confirm_by_fetching(&self, spec: &mut Spec) -> Result<bool> {
        let is_delivered_atomic = spec.verb == Verb::Atomic && spec.has(sys::FI_DELIVERY_COMPLETE);
        if !(is_delivered_atomic && self.info.quirks().breaks_on_delivered_atomics) {
            return Ok(false);
        }
        let may_fetch = self.limits.of_verb(Verb::FetchAtomic).is_available
            && spec.window.access.contains(Access::REMOTE_READ);
        // A counter would take it for a read.
        if !may_fetch || self.has_counters {
            return Err(Error::unsupported(format!(
                "before libfabric 2.6, {} confirms an atomic only by fetching, which needs FI_READ, a region with \
                 REMOTE_READ, and an endpoint without counters",
                self.info.provider()
            )));
        }
        spec.verb = Verb::FetchAtomic;
        spec.flags &= !sys::FI_DELIVERY_COMPLETE;
        Ok(true)
    }

    /// # Safety
    /// The range is valid until `extra` is dropped.
    unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        is_read_only: bool,
        extra: &mut Extra,
    ) -> Result<*mut c_void> {
        let exposure = Exposure {
            is_read_only,
            ..Exposure::default()
        };
        // SAFETY: the caller's contract; peers get no access.
        let registration =
            unsafe { Registration::new(self.site(), Extent::host(start, len), exposure) }?;
        let descriptor = registration.descriptor;
        extra.kept.push(Box::new(registration));
        Ok(descriptor)
    }

    /// # Safety
    /// As `start`, and the segments are host memory.
    unsafe fn copy_through(
        &self,
        spec: &Spec,
        shape: Option<&Shape<'_>>,
        segments: &Segments<M>,
        extra: &mut Option<Box<Extra>>,
    ) -> Result<Piece> {
        let verb = spec.verb;
        let prefix = self.limits.of_verb(spec.verb).prefix;
        let len = segments.byte_len().min(if verb.is_receive() {
            self.limits.of_verb(verb).longest
        } else {
            usize::MAX
        });
        let (room, results) = match verb {
            Verb::FetchAtomic => (2 * section(len), section(len)),
            Verb::CompareAtomic => (3 * section(len), section(len)),
            _ if self.lands(verb, len) => (LANDING, prefix),
            _ => (prefix + len.max(1), prefix),
        };
        let (memory, extra) = self.own_memory(self.side(verb), room, extra)?;
        // SAFETY: the segments are valid, and `memory` has `room` bytes that nothing else uses.
        unsafe {
            if !verb.fills() || verb.is_atomic() {
                segments
                    .iter()
                    .fold(memory.start.add(prefix), |to, segment| {
                        copy_shared(segment.start, to, segment.len);
                        to.add(segment.len)
                    });
            }
            if let Some(Shape::Compared(values)) = shape {
                copy_shared(values.as_ptr(), memory.start.add(2 * section(len)), len);
            }
        }
        if verb.fills() {
            extra.copy_back.from = memory.start.wrapping_add(results);
            extra.copy_back.prefix = prefix;
            extra.copy_back.to.extend(segments.iter().map(|each| iovec {
                iov_base: each.start.cast(),
                iov_len: each.len,
            }));
        }
        Ok(Piece {
            len: prefix + len,
            ..memory
        })
    }

    /// At least `len` bytes, which the operation has to itself until it is released.
    fn own_memory<'a>(
        &self,
        side: &Side<M>,
        len: usize,
        extra: &'a mut Option<Box<Extra>>,
    ) -> Result<(Piece, &'a mut Extra)> {
        let Some(class) = Block::SIZES.iter().position(|&size| len <= size) else {
            let mapping = Mapping::new(len)?;
            let extra = extra.get_or_insert_default();
            let start = mapping.start();
            // SAFETY: `extra` drops the mapping after the registration.
            let descriptor = self
                .limits
                .needs_registration
                .then(|| unsafe { self.register(start, len, false, extra) })
                .transpose()?;
            extra.kept.push(Box::new(mapping));
            return Ok((
                Piece {
                    start,
                    len,
                    descriptor: descriptor.unwrap_or(ptr::null_mut()),
                },
                extra,
            ));
        };
        let (spare, block) = side.queue.briefly(|state| {
            (
                state.slots.spare_extra(),
                state.lane(side.lane).blocks[class].pop(),
            )
        });
        let block = block.map_or_else(|| self.add_blocks(side, class), Ok)?;
        let extra = extra.insert(spare);
        extra.block = Some(block);
        Ok((
            Piece {
                start: block.start,
                len,
                descriptor: block.descriptor,
            },
            extra,
        ))
    }

    /// Gives the lane a chunk of blocks, less the one returned.
    fn add_blocks(&self, side: &Side<M>, class: usize) -> Result<Block> {
        let mapping = Mapping::new(CHUNK)?;
        let start = mapping.start();
        // SAFETY: the lane keeps both, and drops the registration first.
        let register = || unsafe {
            Registration::new(self.site(), Extent::host(start, CHUNK), Exposure::default())
        };
        let registration = self.limits.needs_registration.then(register).transpose()?;
        let descriptor = registration
            .as_ref()
            .map_or(ptr::null_mut(), |registration| registration.descriptor);
        let block = |offset| Block {
            start: start.wrapping_add(offset),
            descriptor,
            class,
        };
        side.queue.briefly(|state| {
            let lane = state.lane(side.lane);
            lane.pinned
                .insert(start.addr() as u64, Arc::new((registration, mapping)));
            lane.blocks[class].extend((0..CHUNK).step_by(Block::SIZES[class]).skip(1).map(block));
        });
        Ok(block(0))
    }
}
