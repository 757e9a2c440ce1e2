#include "postgres.h"

#include "catalog/pg_conversion.h"
#include "catalog/pg_namespace.h"
#include "mb/pg_wchar.h"

#include "utf8.h"

static bool is_ascii(const char *start, const char *end)
{
    while (start < end && !IS_HIGHBIT_SET(*start))
        start++;
    return start == end;
}

bool utf8_convert(Text *text, char *start)
{
    int encoding = GetDatabaseEncoding();
    int length = (int)(text->at - start);

    if (encoding == PG_UTF8 || is_ascii(start, text->at))
        return true;
    if (encoding == PG_SQL_ASCII)
        return pg_encoding_verifymbstr(PG_UTF8, start, length) == length;

    Oid conversion = FindDefaultConversion(PG_CATALOG_NAMESPACE, encoding, PG_UTF8);
    if (!OidIsValid(conversion))
        return false;

    int capacity = length * MAX_CONVERSION_GROWTH + 1;
    char *converted = palloc(capacity);
    if (pg_do_encoding_conversion_buf(conversion, encoding, PG_UTF8, (unsigned char *)start, length,
                                      (unsigned char *)converted, capacity, true) != length)
        return false;
    text->at = start;
    text_put_string(text, converted);
    return true;
}

char *utf8_name(const char *name)
{
    char buffer[NAMEDATALEN * MAX_CONVERSION_GROWTH];
    Text text = {.at = buffer, .end = buffer + sizeof buffer};

    text_put_string(&text, name);
    if (!utf8_convert(&text, buffer))
        for (char *at = buffer; at < text.at; at++)
            if (IS_HIGHBIT_SET(*at))
                *at = '?';
    return pnstrdup(buffer, text.at - buffer);
}
