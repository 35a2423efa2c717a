// Requests from a fuzzer's input. Random bytes would almost never be a valid one.
#pragma once

#include <optional>

#include "server/scheduler/operation.h"
#include "server/wire/messages.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/case.h"

namespace attnd::test {

// `usual`, or now and then a number at a limit, or any number.
int64_t MostlyInteger(int64_t usual, Choices& choices);

// Makes `header` a stream's first message, without data. Most are valid and small, and any number
// in them can take any value.
void DrawHeader(Choices& choices, v1::AttendStreamRequest& header);

// The forward pass's inputs, for an operation that takes only milliseconds to compute.
std::optional<Case> CaseIfSmall(const Operation& operation);

// Returns whether one of the case's key indices names no key of its sequence. A few cases have one.
bool HasIndexOutOfRange(const Case& c);

}  // namespace attnd::test
