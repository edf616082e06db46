#include "request.h"

#include "bind.h"
#include "command.h"
#include "dial.h"
#include "park.h"
#include "prepare.h"
#include "size/size.h"
#include "stop.h"

void release_channel(struct channel *channel) {
    if (!channel->port) command_abandon(channel);
    channel_free(channel);
}

static bool serve_on_channel(struct channel *channel, const struct header *header,
                             struct cursor payload) {
    struct resize_request size;
    switch (header->kind) {
    case ATTACH:
        /* A host whose disk was full may ask for events that it acknowledged but never kept. */
        if (header->offset > channel->acknowledged && !channel_acknowledge(channel, header->offset))
            return false;
        channel->sent = channel->acknowledged;
        channel->attached = channel->input_changed = true;
        return true;
    case ACK:
        return channel_acknowledge(channel, header->offset);
    case INPUT:
        size_expect_change();
        return channel_take_input(channel, header->offset, payload);
    case END_INPUT:
        channel_end_input(channel);
        return true;
    case RESIZE:
        if (!take(&payload, &size, sizeof size)) return false;
        command_resize(channel, size);
        return true;
    case RELEASE:
        release_channel(channel);
        return true;
    default:
        return false;
    }
}

bool serve_request(const struct header *header, struct cursor payload) {
    struct channel *channel;
    struct signal_request signal;
    switch (header->kind) {
    case BIND:
        size_refresh();
        return bind_session(payload);
    case PREPARE:
        return prepare_files(payload);
    case PARK:
        return park_soon();
    case SPAWN:
        if (!(channel = channel_open(header->channel))) return false;
        size_refresh();
        command_start(channel, payload);
        return true;
    case DIAL:
        if (!header->offset || header->offset > UINT16_MAX) return false;
        if (!(channel = channel_open(header->channel))) return false;
        dial_start(channel, (uint16_t)header->offset);
        return true;
    case SIGNAL:
        if (!header->channel || !take(&payload, &signal, sizeof signal)) return false;
        command_signal(header->channel, signal);
        return true;
    case TERMINATE:
        stop_begin(header->offset);
        return true;
    default:
        channel = channel_find(header->channel);
        return channel && serve_on_channel(channel, header, payload);
    }
}
