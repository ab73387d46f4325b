//! The collectives, as steps of an `Exchanger`. Short data takes a logarithmic number of steps,
//! and long data goes round a ring, which moves the fewest bytes.

use super::exchange::Exchanger;
use libfabric::{
    Result, Threading,
    bytemuck::{Pod, cast_slice, cast_slice_mut},
};
use std::ops::Range;

/// From so many bytes in all, the ring is used.
const LONG: usize = 32 << 10;
/// Up to so many bytes for each rank, `all_to_all` forwards blocks to save steps.
const SHORT_BLOCK: usize = 256;

pub(super) struct Ranks<'a, M: Threading> {
    pub(super) exchanger: &'a mut Exchanger<M>,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Of `u128`, which is aligned for any element.
    pub(super) scratch: &'a mut Vec<u128>,
}

fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..)
        .map(|step| 1 << step)
        .take_while(move |&distance| distance < size)
}

/// Part `index` of `len` elements that are cut into `size`.
fn share(len: usize, size: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / size) + index.min(len % size);
    start(index)..start(index + 1)
}

/// Two ranges that do not overlap.
fn both<T>(data: &mut [T], read: Range<usize>, written: Range<usize>) -> (&[T], &mut [T]) {
    if read.end <= written.start {
        let (low, high) = data.split_at_mut(written.start);
        (&low[read], &mut high[..written.len()])
    } else {
        let (low, high) = data.split_at_mut(read.start);
        (&high[..read.len()], &mut low[written])
    }
}

fn scratch<T: Pod>(scratch: &mut Vec<u128>, len: usize) -> &mut [T] {
    let bytes = len * size_of::<T>();
    scratch.resize(scratch.len().max(bytes.div_ceil(16)), 0);
    cast_slice_mut(&mut cast_slice_mut::<_, u8>(scratch)[..bytes])
}

impl<M: Threading> Ranks<'_, M> {
    fn after(&self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank < self.size {
            rank
        } else {
            rank - self.size
        }
    }

    fn before(&self, distance: usize) -> usize {
        self.after(self.size - distance)
    }

    /// By dissemination. Gives the first of the `bytes` of the ranks before it that differs.
    pub(super) fn barrier(&mut self, byte: u8) -> Result<Option<u8>> {
        let mut differing = None;
        for distance in distances(self.size) {
            let (to, from, mut theirs) = (self.after(distance), self.before(distance), [0]);
            self.exchanger.exchange(
                Some((to, &[differing.unwrap_or(byte)])),
                Some((from, &mut theirs)),
            )?;
            differing = differing.or((theirs != [byte]).then_some(theirs[0]));
        }
        Ok(differing)
    }

    /// Down a binomial tree. Long data is scattered that way, and then gathered round the ring.
    pub(super) fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()> {
        let (size, len) = (self.size, data.len());
        let place = (self.rank + size - root) % size;
        let is_scattered = len >= LONG * size && size > 2;
        let subtree = |top: usize, width: usize| match is_scattered {
            true => share(len, size, top).start..share(len, size, size.min(top + width) - 1).end,
            false => 0..len,
        };
        let mut width = size.next_power_of_two();
        if place > 0 {
            width = 1 << place.trailing_zeros();
            self.exchanger.exchange(
                None,
                Some((self.before(width), &mut data[subtree(place, width)])),
            )?;
        }
        while width > 1 {
            width /= 2;
            if place + width < size {
                self.exchanger.exchange(
                    Some((self.after(width), &data[subtree(place + width, width)])),
                    None,
                )?;
            }
        }
        if is_scattered {
            self.ring_gather(data, place)
        } else {
            Ok(())
        }
    }

    /// Each rank has one share, and the next rank the next one.
    fn ring_gather<T: Pod>(&mut self, data: &mut [T], own: usize) -> Result<()> {
        let (size, len, to, from) = (self.size, data.len(), self.after(1), self.before(1));
        for step in 0..size - 1 {
            let [sent, received] =
                [0, 1].map(|back| share(len, size, (own + 2 * size - step - back) % size));
            let (sent, received) = both(data, sent, received);
            self.exchanger.exchange(
                Some((to, cast_slice(sent))),
                Some((from, cast_slice_mut(received))),
            )?;
        }
        Ok(())
    }

    /// Bruck's algorithm, or the ring.
    pub(super) fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<()> {
        let block = own.len();
        if all.len() >= LONG {
            all[self.rank * block..][..block].copy_from_slice(own);
            return self.ring_gather(all, self.rank);
        }
        all[..block].copy_from_slice(own);
        for distance in distances(self.size) {
            let len = distance.min(self.size - distance) * block;
            let (sent, received) = both(all, 0..len, distance * block..distance * block + len);
            let (to, from) = (self.before(distance), self.after(distance));
            self.exchanger
                .exchange(Some((to, sent)), Some((from, received)))?;
        }
        all.rotate_right(self.rank * block);
        Ok(())
    }

    pub(super) fn all_reduce<T: Pod>(
        &mut self,
        data: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        if size_of_val(data) < LONG {
            return self.reduce_by_doubling(data, combine);
        }
        let (size, len, to, from) = (self.size, data.len(), self.after(1), self.before(1));
        for step in 0..size - 1 {
            let [sent, received] =
                [0, 1].map(|back| share(len, size, (self.rank + 2 * size - step - back) % size));
            let theirs = scratch::<T>(self.scratch, received.len());
            self.exchanger.exchange(
                Some((to, cast_slice(&data[sent]))),
                Some((from, cast_slice_mut(theirs))),
            )?;
            data[received]
                .iter_mut()
                .zip(theirs)
                .for_each(|(own, theirs)| *own = combine(*theirs, *own));
        }
        self.ring_gather(data, to)
    }

    /// The ranks above the largest power of two hand their data to one below it.
    fn reduce_by_doubling<T: Pod>(
        &mut self,
        data: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let (rank, power) = (self.rank, 1 << self.size.ilog2());
        if rank >= power {
            self.exchanger
                .exchange(Some((rank - power, cast_slice(data))), None)?;
            return self
                .exchanger
                .exchange(None, Some((rank - power, cast_slice_mut(data))));
        }
        let extra = Some(rank + power).filter(|&extra| extra < self.size);
        let theirs = scratch::<T>(self.scratch, data.len());
        for other in extra
            .into_iter()
            .chain(distances(power).map(|distance| rank ^ distance))
        {
            let send = (other < power).then(|| (other, cast_slice(data)));
            self.exchanger
                .exchange(send, Some((other, cast_slice_mut(theirs))))?;
            // The lower rank's comes first, so that both get the same bits.
            for (own, &theirs) in data.iter_mut().zip(&*theirs) {
                *own = if rank < other {
                    combine(*own, theirs)
                } else {
                    combine(theirs, *own)
                };
            }
        }
        extra.map_or(Ok(()), |extra| {
            self.exchanger
                .exchange(Some((extra, cast_slice(data))), None)
        })
    }

    /// Bruck's algorithm, or an exchange with each rank in turn.
    pub(super) fn all_to_all(&mut self, sent: &[u8], received: &mut [u8]) -> Result<()> {
        let (rank, size) = (self.rank, self.size);
        let block = sent.len() / size;
        let of = |rank: usize| rank * block..(rank + 1) * block;
        if block > SHORT_BLOCK || size < 4 {
            received[of(rank)].copy_from_slice(&sent[of(rank)]);
            return (1..size).try_for_each(|distance| {
                let (to, from) = (self.after(distance), self.before(distance));
                self.exchanger.exchange(
                    Some((to, &sent[of(to)])),
                    Some((from, &mut received[of(from)])),
                )
            });
        }
        // Block `i` has `i` ranks still to go, and goes them bit by bit.
        let mut blocks = sent.to_vec();
        blocks.rotate_left(rank * block);
        for distance in distances(size) {
            let moving = (0..size).filter(|index| index & distance != 0);
            let outgoing: Vec<u8> = moving
                .clone()
                .flat_map(|index| &blocks[of(index)])
                .copied()
                .collect();
            let (to, from) = (self.after(distance), self.before(distance));
            let incoming = scratch(self.scratch, outgoing.len());
            self.exchanger
                .exchange(Some((to, &outgoing)), Some((from, incoming)))?;
            for (place, index) in moving.enumerate() {
                blocks[of(index)].copy_from_slice(&incoming[of(place)]);
            }
        }
        for distance in 0..size {
            received[of((rank + size - distance) % size)].copy_from_slice(&blocks[of(distance)]);
        }
        Ok(())
    }
}
