//! The KV cache: for each layer, a buffer of keys and one of values, by slot. They double as more pages are used.

use std::io;

use cubecl::Runtime;
use monojog_ops::{FloatFormat, Heads, Mask, PAGE_TOKENS, Page, Plan};

use crate::attention::{Staged, staged_width};
use crate::copy::copy;
use crate::device::{Buffer, Device};

const FIRST_PAGES: usize = 16;

/// Which pool a layer's pages are in, if it is cached.
pub fn pool_of(mask: Mask) -> Option<usize> {
    (!mask.is_bidirectional()).then_some(usize::from(matches!(mask, Mask::Window(_))))
}

/// A page's place in one pool.
pub fn place_in(page: Page, pool: usize) -> Option<usize> {
    [Some(page.full), page.window][pool]
}

struct Store {
    pool: usize,
    /// Of keys, and as many of values.
    page_bytes: usize,
    buffers: Option<[Buffer; 2]>,
}

/// The stores, and each layer's. A page holds either a source or a reply, so cross-attention shares with the layer before it.
fn stores(plan: &Plan, format: FloatFormat) -> (Vec<Store>, Vec<Option<usize>>) {
    let (mut stores, mut shared) = (Vec::new(), None::<Heads>);
    let store = |attend: monojog_ops::Attend| {
        let (pool, heads) = (pool_of(attend.mask)?, attend.heads);
        if std::mem::replace(&mut shared, (attend.mask == Mask::Causal).then_some(heads)) != Some(heads)
            || attend.mask != Mask::Cross
        {
            stores.push(Store {
                pool,
                page_bytes: PAGE_TOKENS * staged_width(heads.kv * heads.size, heads.size) * format.size(),
                buffers: None,
            });
        }
        Some(stores.len() - 1)
    };
    let of_layers = plan.attentions().map(store).collect();
    (stores, of_layers)
}

/// The device memory of a page in each pool.
pub fn page_bytes(plan: &Plan, format: FloatFormat) -> [usize; 2] {
    let (stores, _) = stores(plan, format);
    [0, 1].map(|pool| stores.iter().filter(|store| store.pool == pool).map(|store| 2 * store.page_bytes).sum())
}

/// The most pages in either pool, with buffers of at most `limit` bytes.
pub fn most_pages(plan: &Plan, format: FloatFormat, limit: usize) -> usize {
    stores(plan, format).0.iter().map(|store| limit / store.page_bytes).min().unwrap_or(usize::MAX)
}

pub struct Cache {
    stores: Vec<Store>,
    of_layers: Vec<Option<usize>>,
    format: FloatFormat,
    most_pages: [usize; 2],
}

impl Cache {
    pub fn new(plan: &Plan, format: FloatFormat, most_pages: [usize; 2]) -> Self {
        let (stores, of_layers) = stores(plan, format);
        Self { stores, of_layers, format, most_pages }
    }

    /// Makes room for `pages`.
    pub fn reach<R: Runtime>(&mut self, device: &Device<R>, pages: impl Iterator<Item = Page>) -> io::Result<()> {
        device.health.check()?;
        let needed = pages.fold([1; 2], |needed, page| {
            [0, 1].map(|pool| place_in(page, pool).map_or(0, |place| place + 1).max(needed[pool]))
        });
        for Store { pool, page_bytes, buffers } in &mut self.stores {
            let (held, most) =
                (buffers.as_ref().map_or(0, |[keys, _]| keys.bytes() / *page_bytes), self.most_pages[*pool]);
            if needed[*pool] > held {
                assert!(needed[*pool] <= most, "a page is past its pool");
                let allocate = |pages: usize| {
                    Ok::<_, io::Error>([device.allocate(pages * *page_bytes)?, device.allocate(pages * *page_bytes)?])
                };
                let grown = allocate(needed[*pool].next_power_of_two().max(FIRST_PAGES).min(most))
                    .or_else(|_| allocate((needed[*pool] + needed[*pool] / 8).min(most)))
                    .or_else(|_| allocate(needed[*pool]))?;
                buffers
                    .iter()
                    .flatten()
                    .zip(&grown)
                    .for_each(|(old, new)| copy(device, Some(old), &new.part(0..old.bytes())));
                *buffers = Some(grown);
            }
        }
        Ok(())
    }

    /// Its keys and its values, if it is cached.
    pub fn layer(&self, layer: usize) -> Option<[Staged; 2]> {
        Some(self.stores[self.of_layers[layer]?].buffers.clone()?.map(|buffer| Staged { buffer, format: self.format }))
    }

    /// Each part of a page, where it has a place.
    fn parts(&self, page: Page) -> impl Iterator<Item = Option<Buffer>> {
        self.stores.iter().flat_map(move |store| {
            let bytes =
                place_in(page, store.pool).map(|place| place * store.page_bytes..(place + 1) * store.page_bytes);
            store.buffers.iter().flatten().map(move |buffer| Some(buffer.part(bytes.clone()?)))
        })
    }

    pub fn copy_page<R: Runtime>(&mut self, device: &Device<R>, from: Page, to: Page) -> io::Result<()> {
        self.reach(device, [from, to].into_iter())?;
        self.parts(from)
            .zip(self.parts(to))
            .filter_map(|(from, to)| from.zip(to))
            .for_each(|(from, to)| copy(device, Some(&from), &to));
        Ok(())
    }

    pub fn read_page<R: Runtime>(&self, device: &Device<R>, page: Page) -> io::Result<Vec<u8>> {
        let parts: Vec<Buffer> = self.parts(page).flatten().collect();
        Ok(bytemuck::cast_slice(&device.read(&parts.iter().collect::<Vec<_>>())?).to_vec())
    }

    pub fn write_page<R: Runtime>(&mut self, device: &Device<R>, page: Page, bytes: &[u8]) -> io::Result<()> {
        self.reach(device, [page].into_iter())?;
        let (whole, mut start) = (device.upload(bytes.to_vec())?, 0);
        for part in self.parts(page).flatten() {
            copy(device, Some(&whole.part(start..start + part.bytes())), &part);
            start += part.bytes();
        }
        Ok(())
    }
}
