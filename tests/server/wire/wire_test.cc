#include <google/protobuf/unknown_field_set.h>

#include "tests/server/support/fakes.h"
#include "tests/server/support/messages.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using Request = v1::AttendRequest;
using ::testing::ElementsAre;

Request Valid() { return RequestOf(RandomCase({.q_len = 2, .kv_len = 3, .head_dim = 4})); }

absl::Status ParseEdited(const std::function<void(Request&)>& edit) {
  Request request = Valid();
  edit(request);
  return ParseUnaryRequest(request).status();
}

void AddUnknownField(google::protobuf::Message& message) {
  message.GetReflection()->MutableUnknownFields(&message)->AddVarint(99, 1);
}

TEST(Wire, PassesEveryOptionOn) {
  ASSERT_EQ(v1::AttentionOptions::descriptor()->field_count(), 21) << "cover the new option";
  Request request = Valid();
  for (v1::Tensor* tensor : {request.mutable_q(), request.mutable_k(), request.mutable_v()}) {
    tensor->mutable_shape()->erase(tensor->shape().begin());
  }
  v1::AttentionOptions& sent = *request.mutable_options();
  sent.set_scale(0);
  sent.set_causal(true);
  sent.add_q_offset(5);
  sent.add_k_offset(6);
  sent.mutable_window()->set_left(0);
  sent.mutable_window()->set_right(7);
  sent.set_sink_tokens(8);
  sent.set_softcap(9);
  sent.add_alibi_slopes(10);
  sent.add_sinks(11);
  for (const int end : {0, 2}) sent.add_cu_seqlens_q(end);
  for (const int end : {0, 3}) sent.add_cu_seqlens_k(end);
  sent.set_dropout(0.5);
  sent.set_seed(0);
  sent.set_first_sequence(12);
  sent.set_first_head(13);
  sent.set_block_size(15);
  sent.set_block_offset(14);

  const AttentionOptions got = ParseUnaryRequest(request).value().problem->spec().options;
  EXPECT_EQ(got.scale, 0);
  EXPECT_TRUE(got.causal);
  EXPECT_THAT(got.q_offset, ElementsAre(5));
  EXPECT_THAT(got.k_offset, ElementsAre(6));
  EXPECT_EQ(got.window_left, 0);
  EXPECT_EQ(got.window_right, 7);
  EXPECT_EQ(got.sink_tokens, 8);
  EXPECT_EQ(got.softcap, 9);
  EXPECT_THAT(got.alibi_slopes, ElementsAre(10));
  EXPECT_THAT(got.sinks, ElementsAre(11));
  EXPECT_THAT(got.cu_seqlens_q, ElementsAre(0, 2));
  EXPECT_THAT(got.cu_seqlens_k, ElementsAre(0, 3));
  EXPECT_EQ(got.dropout, 0.5);
  EXPECT_EQ(got.seed, 0);
  EXPECT_EQ(got.first_sequence, 12);
  EXPECT_EQ(got.first_head, 13);
  EXPECT_EQ(got.block_size, 15);
  EXPECT_EQ(got.block_offset, 14);
}

TEST(Wire, PassesTheOptionsOfFp8AndOfVInKOn) {
  Request request = Valid();
  for (v1::Tensor* tensor : {request.mutable_q(), request.mutable_k(), request.mutable_v()}) {
    tensor->set_dtype(v1::DATA_TYPE_FLOAT8_E4M3FN);
    tensor->mutable_data()->resize(tensor->data().size() / sizeof(float));
  }
  v1::AttentionOptions& sent = *request.mutable_options();
  sent.add_q_scale(2);
  sent.add_k_scale(3);
  sent.add_v_scale(4);
  EXPECT_THAT(ParseUnaryRequest(request).value().problem->scales(), ElementsAre(2, 3, 4));

  sent.clear_v_scale();
  sent.set_value_dim(1);
  EXPECT_THAT(ParseUnaryRequest(request).status(), Fails(kInvalidArgument, "v: got a tensor"));
  request.clear_v();
  const Problem problem = ParseUnaryRequest(request).value().problem.value();
  EXPECT_THAT(problem.scales(), ElementsAre(2, 3, 3));
  EXPECT_EQ(problem.out_spec().shape.back(), 1);
}

TEST(Wire, AStepTakesNoDropoutAndOnlyABiasGradientTakesItsRegion) {
  Request step = Valid();
  step.mutable_cache();
  step.mutable_options()->set_dropout(0.5);
  EXPECT_THAT(std::string(ParseUnaryRequest(step).status().message()),
              testing::StartsWith("dropout: got 0.5"));
  Request backward = Valid();
  backward.mutable_backward()->mutable_dbias_region();
  EXPECT_THAT(std::string(ParseUnaryRequest(backward).status().message()),
              testing::StartsWith("dbias_region: got one"));
}

TEST(Wire, APriorityIsNormalUnlessSetAndMustBeKnown) {
  Request request = Valid();
  EXPECT_EQ(ParseUnaryRequest(request)->priority, Priority::kNormal);
  request.set_priority(v1::PRIORITY_LOW);
  EXPECT_EQ(ParseUnaryRequest(request)->priority, Priority::kLow);
  request.set_priority(v1::PRIORITY_HIGH);
  EXPECT_EQ(ParseUnaryRequest(request)->priority, Priority::kHigh);
  request.set_priority(static_cast<v1::Priority>(9));
  EXPECT_THAT(ParseUnaryRequest(request).status(), Fails(kInvalidArgument, "priority: got 9"));
}

TEST(Wire, UnsetIsNotZero) {
  Request request = Valid();
  request.mutable_options()->mutable_window();
  const AttentionOptions got = ParseUnaryRequest(request).value().problem->spec().options;
  EXPECT_EQ(got.scale, std::nullopt);
  EXPECT_EQ(got.window_left, kUnbounded);
  EXPECT_EQ(got.window_right, kUnbounded);
}

TEST(Wire, NamesWhatIsMalformed) {
  const std::pair<const char*, void (*)(Request&)> cases[] = {
      {"k: got nothing", [](Request& r) { r.clear_k(); }},
      {"v.dtype: got 0", [](Request& r) { r.mutable_v()->clear_dtype(); }},
      {"q.dtype: got 77", [](Request& r) { r.mutable_q()->set_dtype(v1::DataType(77)); }},
      {"mask.dtype: got 0, expected DATA_TYPE_BOOL", [](Request& r) { r.mutable_mask(); }},
      {"no negative axis", [](Request& r) { r.mutable_q()->set_shape(1, -2); }},
      {"q.shape", [](Request& r) { r.mutable_q()->set_shape(1, int64_t{1} << 62); }},
      {"q.data: got 0 bytes, expected 32", [](Request& r) { r.mutable_q()->clear_data(); }},
      {"v.data: got 49 bytes, expected 48",
       [](Request& r) { *r.mutable_v()->mutable_data() += 'x'; }},
      {"bias.data: got 0 bytes, expected 2",
       [](Request& r) { r.mutable_bias()->set_dtype(v1::DATA_TYPE_FLOAT16); }}};
  for (const auto& [message, edit] : cases) {
    EXPECT_THAT(ParseEdited(edit), Fails(kInvalidArgument, message));
  }
}

TEST(Wire, NeverIgnoresWhatItDoesNotOffer) {
  const std::pair<const char*, void (*)(Request&)> cases[] = {
      {"k.region has", [](Request& r) { AddUnknownField(*r.mutable_k()->mutable_region()); }},
      {"cache has", [](Request& r) { AddUnknownField(*r.mutable_cache()); }},
      {"the request has a field numbered 99", [](Request& r) { AddUnknownField(r); }},
      {"q has", [](Request& r) { AddUnknownField(*r.mutable_q()); }},
      {"options has", [](Request& r) { AddUnknownField(*r.mutable_options()); }},
      {"window has", [](Request& r) { AddUnknownField(*r.mutable_options()->mutable_window()); }}};
  for (const auto& [message, edit] : cases) {
    EXPECT_THAT(ParseEdited(edit), Fails(kUnimplemented, message));
  }
  v1::AttendStreamRequest message;
  AddUnknownField(message);
  EXPECT_THAT(ParseHeader(message).status(), Fails(kUnimplemented, "99"));
  EXPECT_THAT(ParseChunk(message, Pass::kForward).status(), Fails(kUnimplemented, "99"));
  message = Chunk(v1::TENSOR_ROLE_Q, 0, "x");
  AddUnknownField(*message.mutable_chunk());
  EXPECT_THAT(ParseChunk(message, Pass::kForward).status(), Fails(kUnimplemented, "chunk has"));
}

TEST(Wire, AHeaderHoldsAllOfATensorOrNone) {
  v1::AttendStreamRequest message;
  *message.mutable_header() = Valid();
  message.mutable_header()->mutable_q()->clear_data();
  EXPECT_EQ(ParseHeader(message).value().data.size(), 2);
  message.mutable_header()->mutable_q()->set_data("part");
  EXPECT_THAT(ParseHeader(message).status(), Fails(kInvalidArgument, "q.data: got 4 bytes"));
}

}  // namespace
}  // namespace attnd::test
