// The two rivals in plain MPI. Like hmoe, they give the experts a row for each choice, sorted by expert.
#pragma once

#include <mpi.h>

#include <cstring>
#include <numeric>
#include <vector>

#include "common/launch.hpp"
#include "common/watchdog.hpp"
#include "dispatch/exchanges.hpp"
#include "dispatch/rival_rows.hpp"

namespace hmoe::bench {

/// What the rivals share: a token's form in a message, and the work where the experts are.
template <class T>
class mpi_rival : public token_exchange<T> {
 public:
  void synchronize() override {}
  matrix_view<T> rows() const override { return batch_.rows(rows_); }
  const std::byte* quantized_rows() const override { return nullptr; }
  std::span<const std::int32_t> experts() const override { return experts_; }
  std::span<const std::int32_t> offsets() override { return offsets_; }
  matrix_view<T> combine_backward() override { refuse("the rivals in plain MPI have no backward pass."); }
  void dispatch_backward() override { combine_backward(); }

  ~mpi_rival() override {
    MPI_Type_free(&token_type_);
    MPI_Type_free(&row_type_);
  }

 protected:
  struct token {
    const std::int32_t* ids;
    const float* weights;
    const T* row;
  };

  mpi_rival(const token_batch<T, host_executor>& batch, std::int64_t most_rows)
      : token_exchange<T>(batch, most_rows),
        batch_(batch),
        ranks_(batch.context.size()),
        rank_(batch.context.rank()),
        tokens_(batch.settings.tokens),
        top_k_(batch.settings.top_k),
        hidden_(batch.settings.hidden),
        token_bytes_(batch.work.token_message_bytes(hidden_ * std::int64_t{sizeof(T)})),
        even_(placement::even(batch.settings.experts, ranks_)),
        experts_(even_.experts_of(rank_)),
        first_expert_(even_.first_slot(rank_)),
        rows_(batch.exec, most_rows * hidden_),
        offsets_(experts_.size() + 1),
        cursors_(experts_.size()),
        places_(ranks_ * tokens_ * top_k_),
        watchdog_(time_span(batch.context.settings().timeout),
                  [rank = rank_, timeout = batch.context.settings().timeout] {
                    exit_blocked_rank(
                        rank, {errc::timeout, text("rank ", rank, " waited ", timeout, " s in plain MPI.")});
                  }) {
    held_.reserve(ranks_ * tokens_);
    terms_.reserve(top_k_);
    MPI_Type_contiguous(static_cast<int>(token_bytes_), MPI_BYTE, &token_type_);
    MPI_Type_contiguous(static_cast<int>(hidden_ * sizeof(T)), MPI_BYTE, &row_type_);
    MPI_Type_commit(&token_type_);
    MPI_Type_commit(&row_type_);
  }

  token own_token(std::int64_t index) const {
    return {batch_.ids.data() + index * top_k_, batch_.weights.data() + index * top_k_,
            batch_.x.data() + index * hidden_};
  }

  /// In a message, a token is its ids, its weights and its row.
  token token_at(const std::byte* message) const {
    const auto* const ids = reinterpret_cast<const std::int32_t*>(message);
    const auto* const weights = reinterpret_cast<const float*>(ids + top_k_);
    return {ids, weights, reinterpret_cast<const T*>(weights + top_k_)};
  }
  void pack(const token& source, std::byte* message) const {
    std::memcpy(message, source.ids, top_k_ * sizeof(std::int32_t));
    std::memcpy(message + top_k_ * sizeof(std::int32_t), source.weights, top_k_ * sizeof(float));
    std::memcpy(message + top_k_ * (sizeof(std::int32_t) + sizeof(float)), source.row, hidden_ * sizeof(T));
  }

  /// Copies each token of `held_` to the rows of the experts that it chose here.
  void sort_by_expert() {
    std::ranges::fill(offsets_, 0);
    for (const token& held : held_) {
      for (const std::int32_t id : std::span(held.ids, top_k_)) {
        if (is_local(id)) ++offsets_[id - first_expert_ + 1];
      }
    }
    std::inclusive_scan(offsets_.begin(), offsets_.end(), offsets_.begin());
    std::copy(offsets_.begin(), offsets_.end() - 1, cursors_.begin());
    const std::int64_t row_bytes = hidden_ * std::int64_t{sizeof(T)};
    const bool streams = offsets_.back() * row_bytes > cached_bytes;
    auto place = places_.begin();
    for (const token& held : held_) {
      for (const std::int32_t id : std::span(held.ids, top_k_)) {
        const std::int32_t row = *place++ = is_local(id) ? cursors_[id - first_expert_]++ : elsewhere;
        if (row == elsewhere) continue;
        if (streams)
          stream_bytes(rows_.data() + row * hidden_, held.row, row_bytes);
        else
          std::memcpy(rows_.data() + row * hidden_, held.row, row_bytes);
      }
    }
    if (streams) finish_streaming();
  }

  /// Sets `terms_` to what this rank's experts made of `held_[index]`.
  void list_terms(std::int64_t index) {
    const T* const outputs = this->outputs().data;
    terms_.clear();
    for (std::int64_t choice = 0; choice < top_k_; ++choice) {
      const std::int32_t place = places_[index * top_k_ + choice];
      if (place != elsewhere) terms_.push_back({outputs + place * hidden_, held_[index].weights[choice]});
    }
  }

  template <class Call>
  void with_deadline(const Call& call) {
    watchdog_.guard(call);
  }

  const token_batch<T, host_executor>& batch_;
  int ranks_;
  int rank_;
  std::int64_t tokens_;
  std::int64_t top_k_;
  std::int64_t hidden_;
  std::int64_t token_bytes_;
  MPI_Datatype token_type_ = MPI_DATATYPE_NULL;
  MPI_Datatype row_type_ = MPI_DATATYPE_NULL;
  std::vector<token> held_;
  std::vector<weighted_row<T>> terms_;

 private:
  static constexpr std::int32_t elsewhere = -1;
  /// More rows than this leave a core's share of the cache before the experts read them.
  static constexpr std::int64_t cached_bytes = std::int64_t{4} << 20;

  bool is_local(std::int32_t id) const {
    return static_cast<std::size_t>(id - first_expert_) < experts_.size();
  }

  placement even_;
  std::span<const std::int32_t> experts_;
  std::int64_t first_expert_;
  buffer<T> rows_;
  std::vector<std::int32_t> offsets_;
  std::vector<std::int32_t> cursors_;
  std::vector<std::int32_t> places_;  // [held token][choice]: a row, or `elsewhere`
  watchdog watchdog_;
};

/// Sends a token once to each rank that it visits, and sums there. A receive is posted for the most that can
/// come, so no counts are exchanged, and a step is one message each way.
template <class T>
class per_rank_exchange final : public mpi_rival<T> {
 public:
  per_rank_exchange(const token_batch<T, host_executor>& batch, std::int64_t most_rows)
      : mpi_rival<T>(batch, most_rows),
        owners_(batch.work.even_owners()),
        peers_(this->ranks_),
        peer_sums_(this->tokens_ * this->top_k_),
        receives_(this->ranks_, MPI_REQUEST_NULL),
        sends_(this->ranks_, MPI_REQUEST_NULL),
        statuses_(this->ranks_) {
    for (int step = 1; step < this->ranks_; ++step) {
      order_.push_back((this->rank_ + step) % this->ranks_);
      peer_state& peer = peers_[order_.back()];
      peer.tokens.reserve(this->tokens_);
      peer.outbound = {batch.exec, this->tokens_ * this->token_bytes_};
      peer.inbound = {batch.exec, this->tokens_ * this->token_bytes_};
      peer.sums = {batch.exec, this->tokens_ * this->hidden_};
    }
  }

  void dispatch() override {
    for (const int peer : order_) {
      MPI_Irecv(peers_[peer].inbound.data(), static_cast<int>(this->tokens_), this->token_type_, peer, tag,
                MPI_COMM_WORLD, &receives_[peer]);
    }
    list_visits();
    for (const int peer : order_) {
      std::byte* message = peers_[peer].outbound.data();
      for (const std::int64_t index : peers_[peer].tokens) {
        this->pack(this->own_token(index), message);
        message += this->token_bytes_;
      }
      MPI_Isend(peers_[peer].outbound.data(), static_cast<int>(peers_[peer].tokens.size()), this->token_type_,
                peer, tag, MPI_COMM_WORLD, &sends_[peer]);
    }
    wait_all(receives_);
    this->held_.clear();
    for (std::int64_t index = 0; index < this->tokens_; ++index)
      this->held_.push_back(this->own_token(index));
    for (const int peer : order_) {
      MPI_Get_count(&statuses_[peer], this->token_type_, &peers_[peer].arrived);
      for (std::int64_t index = 0; index < peers_[peer].arrived; ++index)
        this->held_.push_back(this->token_at(peers_[peer].inbound.data() + index * this->token_bytes_));
    }
    // A long message moves only while its sender is inside MPI.
    wait_all(sends_);
    this->sort_by_expert();
  }

  /// A peer's sums arrive where its tokens left from.
  void combine() override {
    for (const int peer : order_) {
      if (peers_[peer].tokens.empty()) continue;
      MPI_Irecv(peers_[peer].outbound.data(), static_cast<int>(peers_[peer].tokens.size()), this->row_type_,
                peer, tag, MPI_COMM_WORLD, &receives_[peer]);
    }
    std::int64_t held = this->tokens_;
    for (const int peer : order_) {
      if (peers_[peer].arrived == 0) continue;
      for (std::int64_t index = 0; index < peers_[peer].arrived; ++index) {
        this->list_terms(held++);
        weighted_sum<T>(this->terms_, this->hidden_, peers_[peer].sums.data() + index * this->hidden_);
      }
      MPI_Isend(peers_[peer].sums.data(), peers_[peer].arrived, this->row_type_, peer, tag, MPI_COMM_WORLD,
                &sends_[peer]);
    }
    wait_all(receives_);
    wait_all(sends_);
    for (std::int64_t index = 0; index < this->tokens_; ++index) {
      this->list_terms(index);
      for (const T* const sum : std::span(peer_sums_).subspan(index * this->top_k_, this->top_k_)) {
        if (sum != nullptr) this->terms_.push_back({sum, 1});
      }
      weighted_sum<T>(this->terms_, this->hidden_, this->batch_.y.data() + index * this->hidden_);
    }
  }

 private:
  static constexpr int tag = 0;

  struct peer_state {
    std::vector<std::int64_t> tokens;  // of this rank, which visit the peer
    int arrived = 0;
    buffer<std::byte> outbound;
    buffer<std::byte> inbound;
    buffer<T> sums;
  };

  void list_visits() {
    for (peer_state& peer : peers_) peer.tokens.clear();
    const std::int32_t* id = this->batch_.ids.data();
    const T** sum = peer_sums_.data();
    for (std::int64_t index = 0; index < this->tokens_; ++index) {
      for (std::int64_t choice = 0; choice < this->top_k_; ++choice, ++sum) {
        const int owner = owners_[*id++];
        peer_state& peer = peers_[owner];
        *sum = nullptr;
        if (owner == this->rank_ || (!peer.tokens.empty() && peer.tokens.back() == index)) continue;
        *sum = reinterpret_cast<const T*>(peer.outbound.data()) + peer.tokens.size() * this->hidden_;
        peer.tokens.push_back(index);
      }
    }
  }

  void wait_all(std::vector<MPI_Request>& requests) {
    this->with_deadline([&] { MPI_Waitall(this->ranks_, requests.data(), statuses_.data()); });
  }

  std::vector<int> owners_;
  std::vector<int> order_;  // of the peers; each rank starts at another
  std::vector<peer_state> peers_;
  std::vector<const T*>
      peer_sums_;  // [token][choice]: where a peer's sum arrives, for its first choice there
  std::vector<MPI_Request> receives_;
  std::vector<MPI_Request> sends_;
  std::vector<MPI_Status> statuses_;
};

/// Gathers every rank's tokens, and reduce-scatters each rank's sums for all of them.
template <class T>
class allgather_exchange final : public mpi_rival<T> {
 public:
  allgather_exchange(const token_batch<T, host_executor>& batch, std::int64_t most_rows)
      : mpi_rival<T>(batch, most_rows),
        gathered_(batch.exec, this->ranks_ * this->tokens_ * this->token_bytes_),
        sums_(batch.exec, this->ranks_ * this->tokens_ * this->hidden_) {
    for (std::int64_t index = 0; index < this->ranks_ * this->tokens_; ++index)
      this->held_.push_back(this->token_at(gathered_.data() + index * this->token_bytes_));
    MPI_Op_create(&add_rows, /*commute=*/1, &add_);
  }
  ~allgather_exchange() override { MPI_Op_free(&add_); }

  void dispatch() override {
    std::byte* const mine = gathered_.data() + this->rank_ * this->tokens_ * this->token_bytes_;
    for (std::int64_t index = 0; index < this->tokens_; ++index)
      this->pack(this->own_token(index), mine + index * this->token_bytes_);
    this->with_deadline([&] {
      MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, gathered_.data(), static_cast<int>(this->tokens_),
                    this->token_type_, MPI_COMM_WORLD);
    });
    this->sort_by_expert();
  }

  void combine() override {
    for (std::int64_t index = 0; index < std::ssize(this->held_); ++index) {
      this->list_terms(index);
      weighted_sum<T>(this->terms_, this->hidden_, sums_.data() + index * this->hidden_);
    }
    this->with_deadline([&] {
      MPI_Reduce_scatter_block(sums_.data(), this->batch_.y.data(), static_cast<int>(this->tokens_),
                               this->row_type_, add_, MPI_COMM_WORLD);
    });
  }

 private:
  /// MPI has no 16-bit floats of its own, and float32 would double the bytes.
  static void add_rows(void* from, void* to,
                       int* rows,  // NOLINT(readability-non-const-parameter): MPI's type
                       MPI_Datatype* row_type) {
    int row_bytes = 0;
    MPI_Type_size(*row_type, &row_bytes);
    const std::array<weighted_row<T>, 2> terms{{{static_cast<const T*>(from), 1}, {static_cast<T*>(to), 1}}};
    weighted_sum<T>(terms, std::int64_t{*rows} * row_bytes / std::int64_t{sizeof(T)}, static_cast<T*>(to));
  }

  buffer<std::byte> gathered_;
  buffer<T> sums_;
  MPI_Op add_ = MPI_OP_NULL;
};

}  // namespace hmoe::bench
