// Reductions and scans across threads. A reducer R has a State, an identity() and combine(left, right).

template <class T> struct FormatOf;
template <> struct FormatOf<bool> : pred {};
template <> struct FormatOf<int> : i32 {};
template <> struct FormatOf<unsigned> : u32 {};
template <> struct FormatOf<float> : f32 {};
template <> struct FormatOf<long long> : i64 {};
template <> struct FormatOf<unsigned long long> : u64 {};
template <> struct FormatOf<double> : f64 {};

struct WordWriter {
  unsigned* words;
  template <class T> DEVICE void operator()(T& field) {
    const auto bits = FormatOf<T>::encode(field);
    *words++ = (unsigned)bits;
    if constexpr (sizeof(T) == 8) *words++ = bits >> 32;
  }
};

struct WordReader {
  const unsigned* words;
  template <class T> DEVICE void operator()(T& field) {
    decltype(FormatOf<T>::encode(field)) bits = *words++;
    if constexpr (sizeof(T) == 8) bits |= (unsigned long long)*words++ << 32;
    field = FormatOf<T>::decode(bits);
  }
};

// A state as plain words, for shuffles and shared memory.
template <class R> struct Slot {
  static constexpr int size = R::words;
  unsigned words[size];

  static DEVICE Slot of(typename R::State state) {
    Slot slot;
    R::fields(state, WordWriter{slot.words});
    return slot;
  }
  DEVICE typename R::State state() const {
    typename R::State state;
    R::fields(state, WordReader{words});
    return state;
  }
};

template <class R> DEVICE typename R::State from_lane(typename R::State state, int lane) {
  Slot<R> slot = Slot<R>::of(state);
#pragma unroll
  for (int i = 0; i < Slot<R>::size; ++i) slot.words[i] = shuffle_from(slot.words[i], lane);
  return slot.state();
}

// Folds Count lanes that are Stride apart. All of them get the same bits.
template <class R, int Stride, int Count> DEVICE typename R::State warp_fold(typename R::State state) {
#pragma unroll
  for (int distance = Stride; distance < Stride * Count; distance *= 2) {
    Slot<R> slot = Slot<R>::of(state);
#pragma unroll
    for (int i = 0; i < Slot<R>::size; ++i) slot.words[i] = shuffle_xor(slot.words[i], distance);
    const bool is_right = !R::symmetric && (threadIdx.x & distance);
    state = R::combine(is_right ? slot.state() : state, is_right ? state : slot.state());
  }
  return state;
}

// Folds Count slots that are Stride apart.
template <class R, int Count, int Stride> DEVICE typename R::State fold_slots(const Slot<R>* slots) {
  typename R::State state = slots[0].state();
#pragma unroll 16
  for (int i = 1; i < Count; ++i) state = R::combine(state, slots[i * Stride].state());
  return state;
}

// The same for neighbouring slots, when a whole warp wants the one result.
template <class R, int Count> DEVICE typename R::State warp_fold_slots(const Slot<R>* slots) {
  constexpr int lanes = Count > 16 ? 32 : 16;
  typename R::State state = R::identity();
#pragma unroll
  for (int start = 0; start < Count; start += lanes) {
    const int i = start + threadIdx.x % lanes;
    if (i < Count) state = start ? R::combine(state, slots[i].state()) : slots[i].state();
  }
  return warp_fold<R, 1, lanes>(state);
}

// Over Count lanes that are Stride apart: returns the fold of those before this one, and makes `total` that of all.
template <class R, int Stride, int Count> DEVICE typename R::State warp_scan(typename R::State& total) {
  const int lane = threadIdx.x % 32, place = lane / Stride % Count;
#pragma unroll
  for (int distance = 1; distance < Count; distance *= 2) {
    const auto earlier = from_lane<R>(total, (lane - distance * Stride) & 31);
    if (place >= distance) total = R::combine(earlier, total);
  }
  const auto before = from_lane<R>(total, (lane - Stride) & 31);
  total = from_lane<R>(total, lane + (Count - 1 - place) * Stride);
  return place ? before : R::identity();
}

// Folds Count neighbouring slots into `carry`, and returns what it was just before slot `own`.
template <class R, int Count> DEVICE typename R::State scan_slots(typename R::State& carry, const Slot<R>* slots, int own) {
  typename R::State before = carry;
#pragma unroll 16
  for (int i = 0; i < Count; ++i) {
    if (i == own) before = carry;
    carry = R::combine(carry, slots[i].state());
  }
  return before;
}

// Adds `rest` to `sum`, and leaves in it what rounding lost, as in Kahan's summation.
template <class T> DEVICE void absorb(T& sum, T& rest) {
  const T next = sum + rest, lost = rest - (next - sum);
  rest = lost - lost == 0 ? lost : 0;  // Or else an infinite sum would turn into NaN.
  sum = next;
}
