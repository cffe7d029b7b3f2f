// Hopper's consumers for packed weights. WGMMA can take only its first operand from registers, which is where weights
// are widened. So this computes weight @ x.T: each warp has one panel, and all the rows of the tile. A warp without a
// panel must still take part in WGMMA, and repeats the last one.

// Two sets of registers take turns, so that one atom is widened while the one before it is multiplied.
INLINE void sum_span(float (&sums)[SUMS], int panel, Ring<X_STAGES>& x, Ring<W_STAGES>& w) {
  const u32 start = shared_start() + W_START + panel * ATOM_BYTES;
  u32 x_empty = 0;
  uint4 weights[2][4];
  ROLLED for (int pair = 0; pair < SPAN / (2 * ATOM); ++pair) {
    UNROLL for (int turn = 0; turn < 2; ++turn) {
      const int atom = turn % ATOMS;
      const bool follows = pair > 0 || turn > 0;
      if (atom == 0) w.wait_until_full();
      PackedAtom packed;
      packed.load(start + (w.stage * ATOMS + atom) * W_BYTES);
      UNROLL for (int part = 0; part < 4; ++part) weights[turn][part] = packed.widen(part);
      if (atom == 0) x.wait_until_full();
      const u64 b = descriptor_at(shared_start() + (x.stage * ATOMS + atom) * X_BYTES);
      UNROLL for (int part = 0; part < 4; ++part) {  // all must be ready before the fence
        uint4& a = weights[turn][part];
        asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
      }
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      UNROLL for (int part = 0; part < 4; ++part)
          MULTIPLY(sums, weights[turn][part], b + 2 * part, follows || part > 0);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      // Only now have the loads of the weights surely ended. An arrival does not wait for them, and neither does TMA.
      if (atom == ATOMS - 1) release(w.empty()), w.advance();
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (atom == 0 && follows) release(x_empty);
      if (atom == ATOMS - 1) x_empty = x.empty(), x.advance();
    }
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL for (int i = 0; i < SUMS; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  release(x_empty);
}

INLINE void consume(const Operands& operands, int rows, int warp, Ring<X_STAGES> x, Ring<W_STAGES> w) {
  const int index = min(warp, BN / PANEL - 1);
  for (Tiles tiles(rows); tiles.remain(); tiles.advance()) {
    Panel panel;
    panel.start(operands, rows, tiles.top(), tiles.first() + PANEL * index);
    float total[SUMS];
    UNROLL for (int i = 0; i < SUMS; ++i) total[i] = -0.0f;
    ROLLED for (int span = 0; span < SERIAL; ++span) {
      float sums[SUMS];
      sum_span(sums, index, x, w);
      panel.add_span(total, sums);
    }
    if (warp == index) panel.store(operands, rows, tiles.split(), total);
  }
}
