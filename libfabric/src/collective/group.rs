//! Collective operations.

use super::{
    builder::{Call, CollectiveBuilder, can_reduce},
    join::{end_join, events_for_groups, join_group},
    steps::{Kind, LARGEST_ELEMENT, Seat},
};
use crate::{
    address::{AddressVector, Peer},
    error::{Error, Result},
    memory::RecvBuffer,
    port::Port,
    sync::{Shared, Threading},
    transfer::atomic::{Element, Update, arithmetic},
};
use std::{
    fmt,
    time::{Duration, Instant},
};

/// Endpoints that do collectives together, from
/// [`Endpoint::join_group`](crate::Endpoint::join_group).
///
/// Every member posts the same collectives in the same order, with the same root, operation and
/// length; they run in that order. Each works in place, on one buffer. Where that has *parts*,
/// there is one for each rank, all equally long.
///
/// A collective that is cancelled or times out gives its buffer back, and the group's later ones
/// fail. So do all of them once a member has gone. The group keeps its endpoint open.
///
/// ```
/// use libfabric::{Caps, Domain, Endpoint, Hints, atomic::Sum};
/// use std::{thread, time::Duration};
///
/// let hints = Hints::rdm().provider("tcp;ofi_rxm").caps(Caps::COLLECTIVE | Caps::DIRECTED_RECV).loopback();
/// let domain = Domain::open(&hints.first()?)?;
/// let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// let add_up = |endpoint: &Endpoint, own: u32| -> libfabric::Result<_> {
///     let members = [endpoint.insert(&a.address()?)?, endpoint.insert(&b.address()?)?];
///     let group = endpoint.join_group(&members, Duration::from_secs(30))?;
///     Ok(group.all_reduce(Sum, vec![own]).wait()?)
/// };
/// thread::scope(|threads| {
///     threads.spawn(|| assert_eq!(add_up(&a, 40).unwrap(), [42]));
///     assert_eq!(add_up(&b, 2).unwrap(), [42]);
/// });
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias("fid_av_set", "fi_av_set", "fi_collective"))]
pub struct Group<M: Threading = Shared> {
    port: Port<M>,
    seat: Seat,
}

impl<M: Threading> Group<M> {
    pub(crate) fn join(
        port: &Port<M>,
        vector: &AddressVector<M>,
        members: &[Peer],
        timeout: Duration,
    ) -> Result<Self> {
        let start = Instant::now();
        let own = port.name()?;
        events_for_groups(&port.0)?;
        let addresses = members
            .iter()
            .map(|&member| vector.address(member))
            .collect::<Result<Vec<_>>>()?;
        let rank = addresses
            .iter()
            .position(|address| address.as_raw_bytes() == own.as_raw_bytes());
        let rank = rank.ok_or_else(|| {
            Error::invalid(format!(
                "the endpoint itself, {own}, is not among the members"
            ))
        })?;
        let (seat, number) = join_group(&port.0, vector, members, rank, timeout)?;

        // The members agree on the highest group number that any has used, and on the shortest
        // packet.
        let mut group = Self {
            port: port.clone(),
            seat: Seat {
                packet: LARGEST_ELEMENT,
                ..seat
            },
        };
        let agreement = group
            .all_reduce(
                crate::transfer::atomic::Max,
                vec![number, !(seat.packet as u64)],
            )
            .post()?;
        let agreed = agreement
            .wait_timeout(timeout.saturating_sub(start.elapsed()))
            .map_err(Error::from);
        let agreed =
            agreed.map_err(|error| error.context("a member did not finish joining the group"))?;
        group.seat.packet =
            (!agreed[1] as usize).clamp(LARGEST_ELEMENT.max(seat.size), seat.packet);
        end_join(&port.0, agreed[0]);
        Ok(group)
    }

    /// This endpoint's place among the members.
    pub fn rank(&self) -> usize {
        self.seat.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.seat.size
    }

    /// Whether the provider has this reduction for elements of type `T`.
    #[doc(alias = "fi_query_collective")]
    pub fn can_reduce<T: Element>(&self, op: impl Update<T>) -> Result<bool> {
        let port = &*self.port.0;
        let how = arithmetic::<T, _>(op);
        port.domain.0.check()?;
        Ok(port
            .transmit
            .queue
            .briefly(|state| can_reduce(port, state, how)))
    }

    /// Completes once every member has posted it.
    #[doc(alias("fi_barrier", "fi_barrier2"))]
    pub fn barrier(&self) -> CollectiveBuilder<'_, (), M> {
        self.collective(Kind::Barrier, ())
    }

    /// Copies the root's buffer to all the others.
    #[doc(alias = "fi_broadcast")]
    pub fn broadcast<B: RecvBuffer<M>>(
        &self,
        root: usize,
        buffer: B,
    ) -> CollectiveBuilder<'_, B, M> {
        self.collective(Kind::Broadcast(root), buffer)
    }

    /// Replaces each element of each member by the combination of all members'.
    #[doc(alias = "fi_allreduce")]
    pub fn all_reduce<B>(&self, op: impl Update<B::Item>, buffer: B) -> CollectiveBuilder<'_, B, M>
    where
        B: RecvBuffer<M, Item: Element>,
    {
        self.collective(Kind::Reduce(None, arithmetic::<B::Item, _>(op)), buffer)
    }

    /// Like [`all_reduce`](Self::all_reduce), but changes only the root's buffer.
    #[doc(alias = "fi_reduce")]
    pub fn reduce<B>(
        &self,
        root: usize,
        op: impl Update<B::Item>,
        buffer: B,
    ) -> CollectiveBuilder<'_, B, M>
    where
        B: RecvBuffer<M, Item: Element>,
    {
        self.collective(
            Kind::Reduce(Some(root), arithmetic::<B::Item, _>(op)),
            buffer,
        )
    }

    /// Like [`all_reduce`](Self::all_reduce), but changes only each member's own part.
    #[doc(alias = "fi_reduce_scatter")]
    pub fn reduce_scatter<B>(
        &self,
        op: impl Update<B::Item>,
        parts: B,
    ) -> CollectiveBuilder<'_, B, M>
    where
        B: RecvBuffer<M, Item: Element>,
    {
        self.collective(Kind::ReduceScatter(arithmetic::<B::Item, _>(op)), parts)
    }

    /// Copies each member's own part to the same place at all the others.
    #[doc(alias = "fi_allgather")]
    pub fn all_gather<B: RecvBuffer<M>>(&self, parts: B) -> CollectiveBuilder<'_, B, M> {
        self.collective(Kind::Gather(None), parts)
    }

    /// Copies each other member's buffer to its part of the root's. Only the root's buffer has
    /// parts.
    #[doc(alias = "fi_gather")]
    pub fn gather<B: RecvBuffer<M>>(&self, root: usize, buffer: B) -> CollectiveBuilder<'_, B, M> {
        self.collective(Kind::Gather(Some(root)), buffer)
    }

    /// Fills each other member's buffer with its part of the root's. Only the root's buffer has
    /// parts.
    #[doc(alias = "fi_scatter")]
    pub fn scatter<B: RecvBuffer<M>>(&self, root: usize, buffer: B) -> CollectiveBuilder<'_, B, M> {
        self.collective(Kind::Scatter(root), buffer)
    }

    /// Swaps part `j` of rank `i` with part `i` of rank `j`, for every pair.
    #[doc(alias = "fi_alltoall")]
    pub fn all_to_all<B: RecvBuffer<M>>(&self, parts: B) -> CollectiveBuilder<'_, B, M> {
        self.collective(Kind::AllToAll, parts)
    }

    fn collective<B: RecvBuffer<M>>(&self, kind: Kind, buffer: B) -> CollectiveBuilder<'_, B, M> {
        CollectiveBuilder(Call {
            port: &self.port,
            buffer,
            kind,
            seat: self.seat,
        })
    }
}

impl<M: Threading> fmt::Debug for Group<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
