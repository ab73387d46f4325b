//! Cutting a read or a write into stripes.

use super::{
    RailOp, RailPeer, RailSlice, Rails, RemoteRailRegion, arrivals::notice, check_count, on_rail,
};
use crate::invalid;
use libfabric::{Op, RegionSlice, Result, Shared, Threading, bytemuck::Pod};
use std::{fmt, ops::Range, sync::atomic::Ordering::Relaxed};

/// Stripes are cut at multiples of this many bytes, which EFA can be asked to write in order.
const STRIPE_ALIGNMENT: usize = 128;

/// A write, from [`Rails::write`] or [`Rails::write_pages`].
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct RailWriteBuilder<'a, T: Pod = u8, M: Threading = Shared> {
    transfer: Transfer<'a, T, M>,
    id: Option<u32>,
    is_delivered: bool,
}

/// A read, from [`Rails::read`] or [`Rails::read_pages`].
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct RailReadBuilder<'a, T: Pod = u8, M: Threading = Shared>(Transfer<'a, T, M>);

struct Transfer<'a, T: Pod, M: Threading> {
    rails: &'a Rails<M>,
    peer: &'a RailPeer,
    local: &'a RailSlice<T, M>,
    remote: &'a RemoteRailRegion<T>,
    pages: Option<Pages>,
}

struct Pages {
    len: usize,
    pairs: Vec<(usize, usize)>,
}

/// One rail's share: a range of the elements, or of the pairs of pages.
struct Stripe {
    rail: usize,
    share: Range<usize>,
    /// The number of stripes in the operation.
    of: usize,
}

impl<M: Threading> Rails<M> {
    /// Writes `local` to the start of `remote`.
    pub fn write<'a, T: Pod>(
        &'a self,
        peer: &'a RailPeer,
        local: &'a RailSlice<T, M>,
        remote: &'a RemoteRailRegion<T>,
    ) -> RailWriteBuilder<'a, T, M> {
        RailWriteBuilder {
            transfer: self.read(peer, local, remote).0,
            id: None,
            is_delivered: false,
        }
    }

    /// Fills `local` from the start of `remote`.
    pub fn read<'a, T: Pod>(
        &'a self,
        peer: &'a RailPeer,
        local: &'a RailSlice<T, M>,
        remote: &'a RemoteRailRegion<T>,
    ) -> RailReadBuilder<'a, T, M> {
        RailReadBuilder(Transfer {
            rails: self,
            peer,
            local,
            remote,
            pages: None,
        })
    }

    /// Writes pages of `page_len` elements. Each pair is the number of a page of `local` and that
    /// of the page of `remote` that it goes to. The rails divide the list evenly.
    pub fn write_pages<'a, T: Pod>(
        &'a self,
        peer: &'a RailPeer,
        local: &'a RailSlice<T, M>,
        remote: &'a RemoteRailRegion<T>,
        page_len: usize,
        pages: impl IntoIterator<Item = (usize, usize)>,
    ) -> RailWriteBuilder<'a, T, M> {
        RailWriteBuilder {
            transfer: self.read_pages(peer, local, remote, page_len, pages).0,
            id: None,
            is_delivered: false,
        }
    }

    /// Reads pages, which are given as for [`write_pages`](Self::write_pages).
    pub fn read_pages<'a, T: Pod>(
        &'a self,
        peer: &'a RailPeer,
        local: &'a RailSlice<T, M>,
        remote: &'a RemoteRailRegion<T>,
        page_len: usize,
        pages: impl IntoIterator<Item = (usize, usize)>,
    ) -> RailReadBuilder<'a, T, M> {
        let pages = Some(Pages {
            len: page_len,
            pairs: pages.into_iter().collect(),
        });
        RailReadBuilder(Transfer {
            rails: self,
            peer,
            local,
            remote,
            pages,
        })
    }
}

impl<T: Pod, M: Threading> Transfer<'_, T, M> {
    /// Whatever else the core refuses, it refuses of the first stripe too, so a mistake moves no
    /// data.
    fn check(&self) -> Result<()> {
        let count = self.rails.rails.len();
        let here = self.local.len();
        let there = self.remote.len();
        check_count("the peer", self.peer.0.len(), count)?;
        check_count("the local region", self.local.0.len(), count)?;
        check_count("the remote region", self.remote.0.len(), count)?;
        match &self.pages {
            None if here > there => Err(invalid(format!(
                "{here} elements do not fit a remote region of {there}"
            ))),
            None => Ok(()),
            Some(Pages { len: 0, .. }) => Err(invalid("a page cannot be empty")),
            Some(Pages { len, pairs }) => {
                let here = here / len;
                let there = there / len;
                pairs
                    .iter()
                    .find(|pair| pair.0 >= here || pair.1 >= there)
                    .map_or(Ok(()), |pair| {
                        Err(invalid(format!(
                            "pages {pair:?} are not among the {here} local and {there} remote pages"
                        )))
                    })
            }
        }
    }

    /// At least one, and each on a rail of its own.
    fn stripes(&self) -> impl ExactSizeIterator<Item = Stripe> + use<T, M> {
        let (units, unit_size) = match &self.pages {
            Some(pages) => (pages.pairs.len(), pages.len.saturating_mul(size_of::<T>())),
            None => (self.local.len(), size_of::<T>()),
        };
        let step = match self.pages {
            Some(_) => 1,
            None => STRIPE_ALIGNMENT >> unit_size.trailing_zeros().min(STRIPE_ALIGNMENT.ilog2()),
        };
        let rails = self.rails.rails.len();
        let steps = units.div_ceil(step);
        let of = units
            .saturating_mul(unit_size)
            .div_ceil(self.rails.stripe_size)
            .min(rails)
            .min(steps)
            .max(1);
        let first = self.rails.turn.fetch_add(of, Relaxed) % rails;
        let cut =
            move |place: usize| ((place * (steps / of) + place.min(steps % of)) * step).min(units);
        (0..of).map(move |place| Stripe {
            rail: (first + place) % rails,
            share: cut(place)..cut(place + 1),
            of,
        })
    }

    fn post(
        &self,
        post: impl Fn(&Stripe) -> Result<Op<RegionSlice<T, M>, M>>,
    ) -> Result<RailOp<T, M>> {
        self.check()?;
        let domains = &self.rails.domains;
        let posted = self.stripes().map(|stripe| match post(&stripe) {
            Ok(op) => Ok((stripe.rail, op)),
            Err(error) => Err(on_rail(stripe.rail, domains[stripe.rail].info(), error)),
        });
        Ok(RailOp::new(domains.clone(), posted.collect::<Result<_>>()?))
    }
}

/// The core's builder for one stripe, by its method for a range or its method for pages.
macro_rules! stripe {
    ($transfer:expr, $stripe:expr, $range:ident, $pages:ident) => {{
        let (
            Transfer {
                rails,
                peer,
                local,
                remote,
                pages,
            },
            Stripe { rail, share, .. },
        ) = (&$transfer, $stripe);
        let (endpoint, peer) = (rails.rails[*rail].data(), peer.data(*rail));
        let (local, remote, share) = (&local.0[*rail], &remote.0[*rail], || share.clone());
        match pages {
            Some(Pages { len, pairs }) => endpoint.$pages(
                peer,
                local.clone(),
                remote,
                *len,
                pairs[share()].iter().copied(),
            ),
            None => endpoint.$range(peer, local.slice(share())?, &remote.slice(share())?),
        }
    }};
}

impl<T: Pod, M: Threading> RailWriteBuilder<'_, T, M> {
    /// Lets the peer learn from [`Rails::wait_landed`] that the whole write has landed. An id has
    /// 24 bits.
    pub fn notify(mut self, id: u32) -> Self {
        self.id = Some(id);
        self
    }

    /// Completes only once the peer can see the data.
    pub fn delivered(mut self) -> Self {
        self.is_delivered = true;
        self
    }

    /// Starts every stripe. It never blocks.
    pub fn post(self) -> Result<RailOp<T, M>> {
        self.transfer.post(|stripe| {
            let mut write = stripe!(self.transfer, stripe, write, write_pages);
            if let Some(id) = self.id {
                write = write.data(notice(id, stripe.of)?);
            }
            Ok(if self.is_delivered {
                write.delivered()
            } else {
                write
            }
            .post()?)
        })
    }

    /// Posts the write and [waits](RailOp::wait) for it.
    pub fn wait(self) -> Result<()> {
        self.post()?.wait()
    }
}

impl<T: Pod, M: Threading> RailReadBuilder<'_, T, M> {
    /// Starts every stripe. It never blocks.
    pub fn post(self) -> Result<RailOp<T, M>> {
        self.0
            .post(|stripe| Ok(stripe!(self.0, stripe, read, read_pages).post()?))
    }

    /// Posts the read and [waits](RailOp::wait) for it.
    pub fn wait(self) -> Result<()> {
        self.post()?.wait()
    }
}

macro_rules! into_future {
    ($($name:ident),*) => {$(
        impl<T: Pod, M: Threading> IntoFuture for $name<'_, T, M> {
            type Output = Result<()>;
            type IntoFuture = RailOp<T, M>;

            fn into_future(self) -> RailOp<T, M> {
                RailOp::or_refused(self.post())
            }
        }
    )*};
}
into_future!(RailWriteBuilder, RailReadBuilder);

impl<T: Pod, M: Threading> fmt::Debug for RailWriteBuilder<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RailWriteBuilder")
            .field("peer", self.transfer.peer)
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}

impl<T: Pod, M: Threading> fmt::Debug for RailReadBuilder<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RailReadBuilder")
            .field("peer", self.0.peer)
            .finish_non_exhaustive()
    }
}
