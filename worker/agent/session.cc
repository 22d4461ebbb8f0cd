#include "worker/agent/session.h"

namespace mlctl {

Session::Session(const Connection& connection, const v1::JoinRequest::Offer& offer)
    : stub_(v1::WorkerService::NewStub(connection.channel())), context_(connection.NewContext()) {
  v1::JoinRequest request;
  *request.mutable_offer() = offer;
  reader_ = std::thread([this, request] { Read(request); });
}

Session::~Session() {
  context_->TryCancel();
  reader_.join();
}

void Session::Read(const v1::JoinRequest& offer) {
  const auto stream = stub_->Join(context_.get());
  stream->Write(offer);
  for (v1::JoinResponse order; stream->Read(&order);) {
    const absl::MutexLock lock(mutex_);
    stream_ = stream.get();
    news_.orders.push_back(order);
    wakeup_.Raise();
  }
  const absl::MutexLock lock(mutex_);
  stream_ = nullptr;
  news_.end = FromGrpc(stream->Finish());
  wakeup_.Raise();
}

Session::News Session::TakeNews() {
  const absl::MutexLock lock(mutex_);
  wakeup_.Clear();
  return std::exchange(news_, {});
}

void Session::Send(const v1::JoinRequest& request) {
  const absl::MutexLock lock(mutex_);
  if (stream_ != nullptr) stream_->Write(request);
}

}  // namespace mlctl
