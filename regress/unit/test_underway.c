#include "samples.h"
#include "source/underway.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Underway, underway_free)

// Asserts which of the listing's rows are to be read, as a string of their indexes.
static void expect(Underway *underway, const char *const *origins, bool complete, const char *expected)
{
    underway_begin_listing(underway);
    g_autoptr(GArray) fresh = underway_sift(underway, origins, g_strv_length((char **)origins), complete);
    g_autoptr(GString) indexes = g_string_new(NULL);
    for (guint i = 0; i < fresh->len; i++)
        g_string_append_printf(indexes, "%u", g_array_index(fresh, guint, i));
    g_assert_cmpstr(indexes->str, ==, expected);
}

static Flight *take_one(Underway *underway, bool retries)
{
    g_autoptr(GPtrArray) flights = underway_take(underway, retries, 10);
    g_assert_cmpuint(flights->len, ==, 1);
    return flights->pdata[0];
}

static Flight *add_marking(Underway *underway, const char *origin)
{
    underway_settle(underway, underway_add(underway, origin)->cursor);
    return take_one(underway, false);
}

static void test_an_updated_row_is_followed(void)
{
    g_autoptr(Underway) underway = underway_new();
    const Flight *flight = underway_add(underway, "(0,1) 9 100 7");
    expect(underway, WORDS("(0,2) 9 101 8", "(0,3) 9 102 7"), true, "0");
    g_assert_cmpstr(flight->origin, ==, "(0,3) 9 102 7");
}

static void test_a_row_with_the_same_id_is_another(void)
{
    g_autoptr(Underway) underway = underway_new();
    underway_add(underway, "(0,1) 9 100 7");
    expect(underway, WORDS("(0,1) 9 100 7", "(0,2) 9 101 7"), true, "1");
}

static void test_doubt_gives_a_repeat(void)
{
    g_autoptr(Underway) underway = underway_new();
    underway_add(underway, "(0,1) 9 100 7");
    expect(underway, WORDS("(0,2) 9 101 7", "(0,3) 9 102 7"), true, "01");
}

static void test_nothing_overtakes_a_row_that_may_be_new(void)
{
    g_autoptr(Underway) underway = underway_new();
    Flight *flight = add_marking(underway, "(0,1) 9 100 7");
    const char **listing = WORDS("(0,2) 9 101 6", "(0,3) 9 102 7", "(0,4) 9 103 8");
    expect(underway, listing, true, "0");
    underway_marked(underway, flight, "104");
    expect(underway, listing, true, "012");
}

static void test_a_listing_from_before_the_mark_brings_no_repeat(void)
{
    g_autoptr(Underway) underway = underway_new();
    Flight *flight = add_marking(underway, "(0,1) 9 100 7");
    underway_begin_listing(underway);
    underway_marked(underway, flight, "101");
    g_autoptr(GArray) fresh = underway_sift(underway, WORDS("(0,1) 9 100 7"), 1, true);
    g_assert_cmpuint(fresh->len, ==, 0);
}

static void test_a_mark_that_is_undone_again_and_again_is_a_refusal(void)
{
    g_autoptr(Underway) underway = underway_new();
    underway_marked(underway, add_marking(underway, "(0,1) 9 100 7"), "101");
    for (int i = 0; i < 3; i++) {
        g_assert_false(underway_is_refused(underway));
        expect(underway, WORDS("(0,2) 9 101 7"), true, "");
        underway_marked(underway, take_one(underway, true), "101");
    }
    g_assert_true(underway_is_refused(underway));
    expect(underway, (const char *[]){NULL}, true, "");
    g_assert_false(underway_is_refused(underway));
}

static void test_only_a_complete_listing_shows_that_a_row_is_gone(void)
{
    g_autoptr(Underway) underway = underway_new();
    underway_not_marked(underway, add_marking(underway, "(0,1) 9 100 7"), false);
    expect(underway, WORDS("(0,2) 9 101 8"), false, "0");
    g_assert_cmpuint(underway_unmarked(underway), ==, 1);
    expect(underway, WORDS("(0,2) 9 101 8"), true, "0");
    g_assert_cmpuint(underway_unmarked(underway), ==, 0);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/underway/an-updated-row-is-followed", test_an_updated_row_is_followed);
    g_test_add_func("/underway/a-row-with-the-same-id-is-another", test_a_row_with_the_same_id_is_another);
    g_test_add_func("/underway/doubt-gives-a-repeat", test_doubt_gives_a_repeat);
    g_test_add_func("/underway/nothing-overtakes-a-row-that-may-be-new", test_nothing_overtakes_a_row_that_may_be_new);
    g_test_add_func("/underway/a-listing-from-before-the-mark-brings-no-repeat",
                    test_a_listing_from_before_the_mark_brings_no_repeat);
    g_test_add_func("/underway/a-mark-that-is-undone-again-and-again-is-a-refusal",
                    test_a_mark_that_is_undone_again_and_again_is_a_refusal);
    g_test_add_func("/underway/only-a-complete-listing-shows-that-a-row-is-gone",
                    test_only_a_complete_listing_shows_that_a_row_is_gone);
    return g_test_run();
}
