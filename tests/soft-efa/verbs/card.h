// What this library and the cards say to each other. src/protocol.rs is the other half.
//
// Every field has 64 bits, so that neither half needs to know of padding.
#pragma once

#include <infiniband/efadv.h>
#include <stdint.h>

// The first word of a command. The words that follow it, and the answer, are given beside each.
enum command {
    DESCRIBE,      // -> struct model
    REGISTER,      // domain, address, length, access -> key
    DEREGISTER,    // key -> 0
    ADD_PEER,      // card, peer's card -> 0
    REMOVE_PEER,   // card, peer's card -> 0
    CREATE_QUEUE,  // card, domain, receives, completions of sends and of receives, flags -> number
    SET_QUEUE,     // card, number, key, retries -> 0
    DESTROY_QUEUE, // card, number -> 0
    POST,          // struct work, with no answer
    REPORT_FULL,   // no answer
};

// The cards of this process.
struct model {
    uint64_t subnet, first_card, cards, part, writes, unsolicited, ordered, send_depth, receive_depth;
};

struct span {
    uint64_t address, length, key;
};

enum { MAX_SPANS = 2, MAX_INLINE = 32 };

struct work {
    uint64_t command, card, queue, id;
    uint64_t opcode; // enum ibv_wr_opcode
    uint64_t to_card, to_queue, queue_key;
    uint64_t remote_address, remote_key, immediate;
    struct span spans[MAX_SPANS]; // Those that are not used have no length.
    uint64_t inline_length;
    uint8_t inline_bytes[MAX_INLINE];
};

// The head of a ring in this process's memory, which the cards read and write as hardware would.
//
// The kernel copies for the cards, a byte at a time if it likes. So the two sides share only each
// entry's `is_full`, of which one byte changes. Each keeps its own place, which counts round.
struct ring {
    uint64_t capacity, cards_place, own_place;
};

struct receive {
    _Atomic uint64_t is_full;
    uint64_t id;
    struct span span;
};

enum { HAS_IMMEDIATE = 1, IS_UNSOLICITED = 2, KNOWS_SENDER = 4 };

struct completion {
    _Atomic uint64_t is_full;
    uint64_t id;
    uint64_t opcode; // enum ibv_wc_opcode
    uint64_t status; // The device's own, or 0.
    uint64_t length, immediate, flags, queue, from_card, from_queue;
};

// Sends a command that has no answer.
void tell_cards(const void *command, size_t size);
// Sends a command and waits until it has taken effect.
uint64_t ask_cards(const uint64_t *words, size_t size);
#define ASK(...) ask_cards((uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}))

// The number that the whole network knows a device's card by. It is also its address handle's.
uint64_t card_of(const struct ibv_context *context);
union ibv_gid gid_of(uint64_t card);

int post_sends(struct ibv_qp *queue, struct ibv_send_wr *list, struct ibv_send_wr **refused);
int post_receives(struct ibv_qp *queue, struct ibv_recv_wr *list, struct ibv_recv_wr **refused);

// Ends the process, for a use of the card that hardware would not allow.
_Noreturn void misuse(const char *why);
